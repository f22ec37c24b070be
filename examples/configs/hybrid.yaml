# One of this library's own optimizers: Sinkhorn, Muon and AdamW under one schedule.
optimizer:
  Hybrid:
    weight_decay: 0.1
schedulers:
  - SequentialLR:
      schedulers:
        - LinearLR: {initial_learning_rate: 0.0, end_learning_rate: 1e-2, total_iters: 20}
        - ConstantLR: {learning_rate: 1e-2, total_iters: 430}
        - LinearLR: {initial_learning_rate: 1e-2, end_learning_rate: 0.0, total_iters: 150}
precision:
  max_gradient_norm: 1.0
