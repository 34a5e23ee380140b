"""Exact rewrites of a graph, for one shape of input. They change only how its values round."""

from .attention import attention
from .canonical import canonical
from .cells import runs_of_cells
from .chains import chains
from .channels import channel_masks_as_products, late_channel_masks
from .endings import without_endings
from .groups import group_norms_in_kernel
from .joins import split_at_joins
from .needed import only_what_is_needed
from .one_pass import steps_in_one_pass
from .pooling import pooling_in_kernel
from .recurrent import recurrent_layers
from .shares import convolutions_by_shares
from .siblings import joined_siblings
from .skipping import convolutions_in_kernel, pointwise_convolutions_in_kernel
from .stacks import joined_steps
from .upsampling import folded_upsampling
from .views import fewer_views

# These leave a graph whose rows can still be followed, so that it can be cut into tiles.
BEFORE_TILES = (canonical, fewer_views, without_endings)
# In this order. `canonical` returns to take the calls that those before it have made.
WITHIN_A_TILE = (
    runs_of_cells,
    joined_steps,
    only_what_is_needed,
    recurrent_layers,
    attention,
    late_channel_masks,
    split_at_joins,
    convolutions_by_shares,
    folded_upsampling,
    convolutions_in_kernel,
    group_norms_in_kernel,
    channel_masks_as_products,
    joined_siblings,
    canonical,
    fewer_views,
    chains,
)
# For a graph that is more than one chain.
FOR_CHUNKS = (pointwise_convolutions_in_kernel, pooling_in_kernel, steps_in_one_pass)
