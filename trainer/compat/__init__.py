"""The only place for other libraries' private names, with a module for each library.

torch's are used everywhere, and so are offered here too, as in `compat.flatten`. No module imports an optional library.
"""

from trainer.compat.torch import SkippedCollectives as SkippedCollectives
from trainer.compat.torch import TensorUnpickler as TensorUnpickler
from trainer.compat.torch import TorchDispatchMode as TorchDispatchMode
from trainer.compat.torch import abandon_sharded_pass as abandon_sharded_pass
from trainer.compat.torch import abort_groups as abort_groups
from trainer.compat.torch import around_exchanges as around_exchanges
from trainer.compat.torch import built_architectures as built_architectures
from trainer.compat.torch import collectives_so_far as collectives_so_far
from trainer.compat.torch import compiling_recomputed_blocks as compiling_recomputed_blocks
from trainer.compat.torch import copy_all as copy_all
from trainer.compat.torch import cpu_has_bf16 as cpu_has_bf16
from trainer.compat.torch import divide_all as divide_all
from trainer.compat.torch import fake_tensors as fake_tensors
from trainer.compat.torch import flatten as flatten
from trainer.compat.torch import flight_record as flight_record
from trainer.compat.torch import forget_forward_order as forget_forward_order
from trainer.compat.torch import forget_sharding as forget_sharding
from trainer.compat.torch import forward_replaced as forward_replaced
from trainer.compat.torch import from_plain_tensors as from_plain_tensors
from trainer.compat.torch import generator_position as generator_position
from trainer.compat.torch import import_optimizers_dependencies as import_optimizers_dependencies
from trainer.compat.torch import in_plain_tensors as in_plain_tensors
from trainer.compat.torch import is_view as is_view
from trainer.compat.torch import kill_workers as kill_workers
from trainer.compat.torch import leaves_of as leaves_of
from trainer.compat.torch import may_mix_samples as may_mix_samples
from trainer.compat.torch import mean_in as mean_in
from trainer.compat.torch import no_torch_function as no_torch_function
from trainer.compat.torch import on_compilation as on_compilation
from trainer.compat.torch import own_parameter as own_parameter
from trainer.compat.torch import plain_attributes as plain_attributes
from trainer.compat.torch import release_unfinished_capture as release_unfinished_capture
from trainer.compat.torch import remove_child as remove_child
from trainer.compat.torch import set_allocator as set_allocator
from trainer.compat.torch import set_divisor_and_skip as set_divisor_and_skip
from trainer.compat.torch import stop_timing_iterations as stop_timing_iterations
from trainer.compat.torch import storage_key as storage_key
from trainer.compat.torch import sync_batch_norm as sync_batch_norm
from trainer.compat.torch import total_norm as total_norm
from trainer.compat.torch import tree_flatten as tree_flatten
from trainer.compat.torch import tree_leaves as tree_leaves
from trainer.compat.torch import tree_map as tree_map
from trainer.compat.torch import tree_map_only as tree_map_only
from trainer.compat.torch import tree_unflatten as tree_unflatten
from trainer.compat.torch import uncompiled as uncompiled
from trainer.compat.torch import unflatten as unflatten
from trainer.compat.torch import unhook as unhook
from trainer.compat.torch import varlen_attention as varlen_attention
from trainer.compat.torch import with_versions_of as with_versions_of
from trainer.compat.torch import without_buffer_sync as without_buffer_sync
from trainer.compat.torch import wrapper_tensor as wrapper_tensor
from trainer.compat.torch import writes_so_far as writes_so_far
