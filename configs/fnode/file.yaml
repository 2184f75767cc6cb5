# An ODE or PDE from your own file
model:
  class_path: lightning_modules.FNODE
data:
  class_path: datamodules.FileData
