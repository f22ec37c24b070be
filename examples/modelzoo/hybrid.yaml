# A tiny GPT-2 under Hybrid, which is given the model and routes its parameters. Run as sophia.yaml.
trainer:
  init:
    backend: {backend_type: CPU}
    seed: 0
    model: {name: gpt2, vocab_size: 256, max_position_embeddings: 32, hidden_size: 32,
            filter_size: 64, num_heads: 2, num_hidden_layers: 1,
            dropout_rate: 0.0, attention_dropout_rate: 0.0}
    optimizer:
      StaticHybrid:
        weight_decay: 0.1
        max_grad_norm: 1.0
        adamw: {betas: [0.9, 0.95]}
        routing: {"*position_embeddings*": adamw}
    schedulers:
    - SequentialLR:
        schedulers:
        - LinearLR: {initial_learning_rate: 0.0, end_learning_rate: 0.03, total_iters: 2}
        - LinearLR: {initial_learning_rate: 0.03, end_learning_rate: 0.0, total_iters: 58}
    - LinearWD: {initial_val: 0.1, end_val: 0.0, total_iters: 60}
    precision: {enabled: false}
    loop: {max_steps: 60}
    checkpoint: {steps: 30}
    logging: {log_steps: 10}
    loggers:
    - TelemetryLogger: null
  fit:
    train_dataloader: {data_processor: GptHDF5MapDataProcessor, data_dir: tiny_gpt2_data,
                       max_sequence_length: 32, batch_size: 16, shuffle: true, shuffle_seed: 0}
