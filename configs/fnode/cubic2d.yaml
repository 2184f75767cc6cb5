# The 2-D cubic oscillator under random forcing
model:
  class_path: lightning_modules.FNODE
data:
  class_path: datamodules.OrdinaryData
  init_args:
    system: cubic2d
