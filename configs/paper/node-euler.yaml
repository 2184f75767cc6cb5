# Second config: a Neural ODE on whole trajectories, trained through euler
model:
  class_path: lightning_modules.NeuralODE
  init_args:
    field: mlp
    angles: []
    interpolation: cubic
    method: euler
    window: 1000000
    finish: false
    epochs: 10
    steps: 20
    learning_rate: 1.0e-3
    learning_rate_decay: 1.0
    weight_decay: 1.0e-5
