# Second config: the Neural FDE recipe as published (for fde/ro, pg, rc and sd)
model:
  class_path: lightning_modules.NeuralFDE
  init_args:
    field: mlp
    method: pece
    start: false
    finish: false
    interval: false
    direct: false
    epochs: 1
    steps: 200
    learning_rate: 1.0e-3
data:
  init_args:
    trajectories: 1
