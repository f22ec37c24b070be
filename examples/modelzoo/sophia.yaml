# A tiny GPT-2 under SophiaG. In any folder:
#   python examples/modelzoo/make_data.py
#   static-optim-cszoo fit examples/modelzoo/sophia.yaml
trainer:
  init:
    backend:
      backend_type: CPU
    seed: 0
    model:
      name: gpt2
      vocab_size: 256
      max_position_embeddings: 32
      hidden_size: 32
      filter_size: 64
      num_heads: 2
      num_hidden_layers: 1
      dropout_rate: 0.0
      attention_dropout_rate: 0.0
    optimizer:
      StaticSophiaG:
        bs: 512  # tokens in a batch
        weight_decay: 0.1
        # The Trainer has one backward pass a step, so the estimate comes from that.
        hessian_interval: 5
    schedulers:
    - CosineDecayLR:
        initial_learning_rate: 0.01
        end_learning_rate: 0.001
        total_iters: 60
    precision:
      enabled: false
      max_gradient_norm: 1.0
    loop:
      max_steps: 60
    checkpoint:
      steps: 30
    logging:
      log_steps: 10
    loggers:
    - TelemetryLogger: null
  fit:
    train_dataloader:
      data_processor: GptHDF5MapDataProcessor
      data_dir: tiny_gpt2_data
      max_sequence_length: 32
      batch_size: 16
      shuffle: true
      shuffle_seed: 0
