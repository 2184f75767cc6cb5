# Korteweg-de Vries
model:
  class_path: lightning_modules.FNODE
data:
  class_path: datamodules.PartialData
  init_args:
    system: kdv
