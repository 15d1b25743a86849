_target_: trainer.models.hub.building.transformers_model
name: ???  # a name on the Hugging Face hub, or a local folder
revision: null  # a branch, tag or commit on the hub
pretrained: true
auto_class: null  # the AutoModel class to load it with; null: as the task and the data need
config: {}  # changes to the model's own config
dtype: auto  # float32, or bfloat16 for the base of adapters; auto: bfloat16 for that base if the precision is bf16
gradient_checkpointing: false  # recompute activations in the backward pass, to save memory
trust_remote_code: false  # allow the model to run code from its repository
use_kernels: false  # on a GPU, download kernels from the hub and run them
attention: null  # transformers' attn_implementation, such as flash_attention_2; null: its own choice
quantize: null  # nf4: hold the frozen base of adapters in four bits
lora_rank: null  # train LoRA adapters of this rank; null: train all weights
lora_alpha: null  # the adapters' scale is this over the rank; null: twice the rank
lora_dropout: 0.0  # the dropout on the adapters' inputs
lora_modules: null  # the layers that get adapters; null: every linear layer but the head
