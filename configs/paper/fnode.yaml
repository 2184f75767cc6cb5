# Second config: the Fourier NODE as published
model:
  class_path: lightning_modules.FNODE
  init_args:
    field: mlp
    hidden: 0
    angles: []
    interpolation: cubic
    derivative: periodic
    cutoff: [300, 512, 256] # Table S1, for ODEs and for one and two space axes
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
