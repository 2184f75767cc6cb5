# Kuramoto-Sivashinsky
model:
  class_path: lightning_modules.FNODE
data:
  class_path: datamodules.PartialData
  init_args:
    system: ks
