"""Every private torch API that autopar uses, so that a new torch release breaks one folder."""

from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_statically_true
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

from autopar._torch.any_sizes import AnySizes
from autopar._torch.autograd import (
    after_backward,
    autograd_number,
    backward_number,
    backward_retains_graph,
    hook_tables,
    hooks_of,
    is_in_backward,
    is_in_functional_call,
    is_transformed,
    is_wanted_by_grad,
    next_autograd_number,
    running_autograd_number,
    storage_id,
    version,
    version_kept,
    view_replay,
    with_autograd,
    without_autocast,
    without_hooks,
)
from autopar._torch.fake_cache import call_on_fakes
from autopar._torch.fakes import FakeMaker, without_function_modes
from autopar._torch.groups import (
    arrived,
    backend_name,
    collectives,
    default_store,
    disconnect,
    finished_work,
    group_named,
    register_group,
    timeout_of,
)
from autopar._torch.kernels import (
    add_to_each,
    after_first_call,
    bytes_allocated_by,
    compile_boxed,
    copy_each,
    has_cuda_autocast,
    keep_gpu_busy,
    onednn_linear,
    when_cuda_starts,
)
from autopar._torch.recording import Recording, graph_module
from autopar._torch.replaying import (
    GraphBuilder,
    ambient_state,
    has_saved_tensors_hooks,
    insert_before,
    without_saved_tensors_hooks,
)
from autopar._torch.sizes import SizeEnvironment, environment_of
from autopar._torch.subclasses import (
    OnOneRank,
    after_collecting,
    allow_foreach,
    before_set_data,
    data_of,
    dtensor_spec,
    local_of,
    move_attributes,
    prepend_hook,
    set_data,
    set_sizes,
    wrapper,
)
from autopar._torch.tracing import (
    BAD_VALUES,
    DATA_DEPENDENT_ERRORS,
    LOOKED_AT_VALUE,
    WROTE_TO_LEAF,
    base_of,
    caches_parametrizations,
    checkpointing_ignored,
    clean_slate,
    constant_on_cpu,
    conversions_seen,
    convert,
    decomposition,
    fake_attributes,
    fake_mode,
    follow,
    from_functional,
    function_class,
    functionalizing,
    global_hooks,
    has_hooks,
    is_under_dispatch_mode,
    lists_seen,
    module_hooks,
    module_tables,
    named_arguments,
    node_of,
    on_fakes,
    on_new_node,
    out_of_place,
    outside_trace,
    overload_of,
    schema,
    stand_in,
    to_functional,
    trace,
    traced_graph,
    tracked,
)
