# ModelZoo's older layout, with the schedule and the clipping in the optimizer's block.
optimizer:
  optimizer_type: SGD
  momentum: 0.9
  weight_decay: 1e-4
  max_gradient_norm: 1.0
  learning_rate:
    - scheduler: Linear
      initial_learning_rate: 0.0
      end_learning_rate: 0.3
      total_iters: 30
    - scheduler: MultiStep
      initial_learning_rate: 0.3
      gamma: 0.3
      milestones: [270, 470]
