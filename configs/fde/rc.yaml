# A fractional RC circuit
model:
  class_path: lightning_modules.NeuralFDE
data:
  class_path: datamodules.FractionalData
  init_args:
    system: rc
