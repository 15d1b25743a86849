_target_: trainer.models.hub.building.transformers_model
name: ???
revision: null
pretrained: true
auto_class: null  # null: as the task and the data need
config: {}
dtype: float32
gradient_checkpointing: false
trust_remote_code: false
use_kernels: false  # true: on a GPU, download kernels from the hub and run them
lora_rank: null
lora_alpha: null  # null: twice the rank
lora_dropout: 0.0
lora_modules: null  # null: every linear layer but the head
