# Second config: a Neural ODE on windows of 10 samples, trained through dopri5
model:
  class_path: lightning_modules.NeuralODE
  init_args:
    field: mlp
    angles: []
    interpolation: cubic
    method: dopri5
    window: 10
    finish: false
    epochs: 10
    steps: 500
    learning_rate: 1.0e-2
    learning_rate_decay: 0.01
    weight_decay: 1.0e-5
