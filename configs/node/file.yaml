# An ODE from your own file, trained through the solver
model:
  class_path: lightning_modules.NeuralODE
data:
  class_path: datamodules.FileData
