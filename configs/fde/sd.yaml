# Fractional substance decay
model:
  class_path: lightning_modules.NeuralFDE
data:
  class_path: datamodules.FractionalData
  init_args:
    system: sd
