# 100-day forecasts of the Earth's pole, from IERS observations
model:
  class_path: lightning_modules.FNODE
  init_args:
    field: linear # as Liouville's equation is
    hidden: 0 # the averages of the past excitation stand for what is not measured
data:
  class_path: datamodules.PolarMotionData
