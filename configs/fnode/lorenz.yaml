# The Lorenz system with a wandering ρ
model:
  class_path: lightning_modules.FNODE
data:
  class_path: datamodules.OrdinaryData
  init_args:
    system: lorenz
