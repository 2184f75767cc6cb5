# A system with memory from your own file
model:
  class_path: lightning_modules.NeuralFDE
data:
  class_path: datamodules.FileData
