"""The kinds of verdict, and what to try for each."""

from trainer.errors import OUT_OF_MEMORY

# Exceptions that have a known remedy. The first match is used.
KNOWN_ERRORS = {
    "hardware": r"uncorrectable (ECC|NVLink)|fallen off the bus|GPU is lost",
    "device_assert": r"device-side assert|illegal memory access",
    "shared_memory": r"(?<!Too much )shared memory|Bus error|</torch_\w+>",
    "worker_died": r"DataLoader worker \(pid",
    "out_of_memory": OUT_OF_MEMORY.pattern,
    "cuda_in_worker": r"Cannot re-initialize CUDA in forked|CUDA error: initialization error",
    "unused_parameters": r"Expected to have finished reduction",
    "reentrant_checkpoint": r"Expected to mark a variable ready only once",
    "sharded_parameter": r"mixed torch.Tensor and DTensor",
    "lone_sample": r"Expected more than 1 value per channel",
    "not_deterministic": r"does not have a deterministic implementation",
    "memory_layout": r"view size is not compatible",
}

ADVICE = {
    "stuck_kernel": "A kernel that was launched at or before that line does not end. If no line is shown, rerun "
    "the job with CUDA_LAUNCH_BLOCKING=1, and the verdict will name it.",
    "device_assert": "Most likely a label or an index is out of range: check the classes, the embeddings' sizes and "
    "any gather. If no line is shown, rerun the job with CUDA_LAUNCH_BLOCKING=1, and the verdict will name it.",
    "hardware": "This is no fault of the code. Take that GPU out of service (see dmesg for Xid errors), and continue "
    "the run on others.",
    "gpu_unresponsive": "Suspect its driver or the GPU itself: see nvidia-smi, and dmesg for Xid errors.",
    "hang": "Look at that line. If the work there is only slow, raise watch.timeout.",
    "loader_hang": "Look at that line. If it takes a lock or uses OpenMP, try loader.start_method=spawn "
    "or data.workers=0.",
    "stalled": "Every rank waits, so suspect the link: run command=doctor, and try NCCL_DEBUG=INFO.",
    "collective_mismatch": "Every rank must call the same collectives in the same order. Look for a "
    "condition on the rank or on the data around that line.",
    "stopped": "Something sent it SIGSTOP, or a debugger holds it. `kill -CONT` lets it go on.",
    "absent": "Check that it was started with the same command, that it can reach MASTER_ADDR, and what it printed.",
    "lost_node": "Check that machine and its network. With --max-restarts and an elastic --nnodes, the "
    "job goes on without it.",
    "crash": "Native code crashed below that line. Check that extensions were built for this torch. If the line "
    "calls a collective, check that its tensors have the same shape on every rank.",
    "killed": "Most often this is the kernel's out-of-memory killer (see dmesg) or the scheduler. Try "
    "fewer data.workers, or a lower train.micro_batch_size.",
    "exception": "The traceback is printed above.",
    "out_of_memory": "A job whose passes are cut by tokens takes smaller ones when it is started again. If one "
    "text is too long, lower data.max_length, or free memory with model.lora_rank or model.quantize. In other jobs, "
    "lower train.micro_batch_size, which keeps the global batch and takes more passes. A new run can "
    "find its size with train.micro_batch_size=auto, and then keeps it (see `settled` in summary.json). "
    "loader.resident_share=0 keeps the data off the GPU. train.activation_checkpointing=true needs less for "
    "activations, and distributed.strategy=fsdp for the model's state; command=estimate shows how much.",
    "worker_died": "It crashed or was killed, often for memory. Try fewer data.workers; with "
    "data.workers=0 the fault shows in the rank itself.",
    "cuda_in_worker": "A forked loader worker cannot use the GPU. Keep the dataset's tensors on the CPU, as the "
    "trainer moves each batch, or set data.workers=0 or loader.start_method=spawn.",
    "shared_memory": "/dev/shm is full. Enlarge it (docker --shm-size), or lower data.workers.",
    "reentrant_checkpoint": "A parameter got its gradient twice in one pass. Call torch.utils.checkpoint with "
    "use_reentrant=False.",
    "sharded_parameter": "A block's weights are whole only while the block itself is called. Call it as "
    "block(x), and not through its forward or its children, or name a class that encloses this code in "
    "distributed.blocks. For an L2 penalty, use optimizer.weight_decay.",
    "lone_sample": "BatchNorm got a micro-batch of one sample. Set train.drop_last=true, or raise the batch size.",
    "not_deterministic": "Replace that operation, or do without train.deterministic and train.invariant.",
    "memory_layout": "Write .reshape in place of .view, or set train.channels_last=false.",
    "unused_parameters": "Some parameters get a gradient only in some passes. Set "
    "distributed.find_unused_parameters=true.",
}
UNSTARTED_WORKER = (
    "It was most likely forked while another thread held a lock. Start threads after the first batch, or set "
    "loader.start_method=spawn."
)
HUNG_REWARD = (
    "Bound the function's work, or run it in a child process that you can kill: a signal or a thread cannot stop "
    "native code. If it is only slow, raise watch.timeout."
)
FAST_PATH_NAMES = {
    "graph": "the step's CUDA graph",
    "decoding": "the decoding of images on the GPU",
    "resident": "the data that is kept on the GPU",
    "marks": "the marks of the GPU's progress",
    "search": "the search for the micro-batch size",
}
IN_FAST_PATH = "The fault may lie in {}: train.fast_paths=false runs the job without any fast path."
