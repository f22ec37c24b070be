# The usual language-model recipe, in ModelZoo's trainer layout: AdamW, warm-up, cosine, clipping.
trainer:
  init:
    optimizer:
      AdamW:
        betas: [0.9, 0.95]
        eps: 1e-8
        weight_decay: 0.1
    schedulers:
      - SequentialLR:
          schedulers:
            - LinearLR:
                initial_learning_rate: 0.0
                end_learning_rate: &peak 3e-3
                total_iters: 30
            - CosineDecayLR:
                initial_learning_rate: *peak
                end_learning_rate: 3e-4
                total_iters: 570
    precision:
      max_gradient_norm: 1.0
