# Keys outside the groups take their defaults from the schema in trainer/config/schema.py.
defaults:
  - schema_defaults
  - model: convnet
  - data: mnist_sample
  - task: classification
  - optimizer: sgd
  - schedule: constant
  - _self_
  - experiment@_global_: mnist_sample

hydra:
  help:
    app_name: ddp-trainer
    template: |
      ddp-trainer: data-parallel PyTorch training, one process per GPU.

        torchrun --nproc_per_node=N -m trainer [overrides]
        python -m trainer [overrides]

      == Examples ==
        experiment=mnist optimizer.lr=0.02          a recipe with one value changed
        experiment=finetune data.root=photos        fine-tune on a folder of class folders
        model=custom model._target_=my.Net +model.width=64
        devices=[2,3]                               local rank i takes the i-th GPU
        run.dir=runs/a                              start a run there, or continue it
        run.dir=runs/a command=evaluate             also: predict, export, preview, estimate, doctor
        experiment=mnist command=verify             prove a few steps; also: find_lr, inspect
        run.dir=runs/a run.mirror=s3://bucket/a     keep a copy that outlives this machine
        --multirun optimizer.lr=0.1,0.01            a sweep
        --config-dir my_configs experiment=mine     your own my_configs/experiment/mine.yaml
        data=shards --help                          the keys of that option
        --cfg job                                   print the config and stop

      == Groups (group=option) ==
      $APP_CONFIG_GROUPS
      == Keys (key=value; train.batch_size is the global batch) ==
      $CONFIG
      --hydra-help lists Hydra's own flags.
