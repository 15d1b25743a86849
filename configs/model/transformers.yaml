# A Hugging Face model, whole or with LoRA adapters.
_target_: trainer.models.hub.building.transformers_model
name: ???  # a name on the Hugging Face hub, a local folder, or a config's JSON file to train from the start
tokenizer: null  # a name on the hub, a folder or a tokenizer.json; null: the model's own
revision: null  # a branch, tag or commit on the hub
pretrained: true  # false takes only the architecture and the tokenizer
auto_class: null  # the AutoModel class to load it with; null: as the task and the data need
config: {}  # changes to the model's own config, as in +model.config.hidden_dropout_prob=0
processor: {}  # changes to its processor of images or sound, as in +model.processor.do_image_splitting=false
train_vision: false  # for chats with images: train the image encoder too
dtype: auto  # float32, or bfloat16 for the base of adapters; auto: bfloat16 for that base if the precision is bf16
gradient_checkpointing: false  # transformers' own recomputing, always on; see also train.activation_checkpointing
trust_remote_code: false  # allow the model to run code from its repository
use_kernels: false  # on a GPU, download kernels from the hub and run them; needs the kernels package
attention: null  # transformers' attn_implementation, such as flash_attention_2; null: its own choice
quantize: null  # nf4: hold the frozen base of adapters in four bits
lora_rank: null  # train LoRA adapters of this rank; null: train all weights
lora_alpha: null  # the adapters' scale is this over the rank; null: twice the rank
lora_dropout: 0.0  # the dropout on the adapters' inputs
lora_modules: null  # the layers that get adapters, as in [q_proj,v_proj]; null: every linear layer but the head
