# Tags give biases a learning rate of their own, and make the decay of the weights grow.
optimizer:
  StaticLamb:
    params:
      - params: "*.bias"
        tag: biases
      - params: "*.weight"
        tag: weights
schedulers:
  - ConstantLR:
      learning_rate: 1e-3
      param_group_tags: biases
  - CosineDecayLR:
      initial_learning_rate: 2e-2
      end_learning_rate: 1e-3
      total_iters: 600
      param_group_tags: weights
  - LinearWD:
      initial_val: 0.01
      end_val: 0.1
      total_iters: 600
      param_group_tags: weights
