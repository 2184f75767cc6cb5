# Second config: the Fourier NODE paper's central-difference baseline
model:
  class_path: lightning_modules.FNODE
  init_args:
    field: mlp
    hidden: 0
    angles: []
    interpolation: cubic
    derivative: central
    augmentations: 0
    depth: [3, 3, 4]
    all_inputs: true
    squared: false
    second_order: false
    finish: false
    refit: false
    epochs: 10
    learning_rate: 1.0e-3
    learning_rate_decay: 1.0
    weight_decay: 1.0e-5
