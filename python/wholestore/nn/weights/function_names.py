"""Which of torch's functions a table takes, by name. Any other is refused.

The lists are closed, since a function that is taken for a read may write to its argument, keep a
pointer to it or ask autograd about it, and would do so to a copy without anyone noticing.
"""

from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They touch no row.
METADATA = _names("""
    dtype device layout ndim dim ndimension requires_grad grad_fn is_leaf is_sparse is_sparse_csr
    is_meta is_cuda is_cpu is_xla is_mps is_xpu is_ipu is_mtia is_maia is_vulkan is_nested
    is_quantized is_mkldnn names has_names itemsize element_size _version _base _grad grad_dtype
    retains_grad output_nr _backward_hooks _post_accumulate_grad_hooks storage_offset
    is_contiguous is_floating_point is_complex is_signed is_conj is_neg is_inference get_device
    _is_view __hash__ __dir__ _has_compatible_shallow_copy_type untyped_storage _is_zerotensor
    _cdata _use_count volatile sparse_dim dense_dim
""")

# They depend on the shape, dtype and device alone.
OF_SHAPE = _names("""
    shape size numel nelement nbytes __len__ is_same_size result_type
    new_empty new_zeros new_ones new_full new_tensor new_empty_strided
""")
LIKE = _names("empty_like zeros_like ones_like full_like rand_like randn_like randint_like")
LIKE_SECOND = _names("view_as reshape_as expand_as type_as to")

CASTS = _names("to cpu cuda float double half bfloat16 type type_as contiguous")

# In place, each element by itself, so that each owner changes its own rows.
ELEMENTWISE_WRITES = _names("""
    zero_ fill_ constant_ copy_ add_ sub_ subtract_ mul_ multiply_ div_ divide_ true_divide_ neg_
    lerp_ addcmul_ addcdiv_ clamp_ clamp_min_ clamp_max_ clip_ nan_to_num_ abs_ sign_ round_
    floor_ ceil_ trunc_ sqrt_ square_ pow_ exp_ log_ tanh_ sigmoid_ relu_ erfinv_ reciprocal_
    masked_fill_ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__
""")
RANDOM_WRITES = _names("""
    normal_ uniform_ kaiming_uniform_ bernoulli_ exponential_ cauchy_ log_normal_ geometric_ random_
""")
OTHER_WRITES = _names("""
    index_add_ index_copy_ index_fill_ index_put_ scatter_ scatter_add_ masked_scatter_ renorm_
    fill_diagonal_ tril_ triu_ addmm_ addr_ cumsum_
""")

READS = _names("""
    T mT H mH t transpose swapaxes swapdims permute movedim moveaxis adjoint real view view_as
    reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as broadcast_to
    narrow select chunk split split_with_sizes tensor_split unbind unfold diagonal diag flip roll
    repeat repeat_interleave tile tril triu cat concat concatenate stack vstack hstack pad
    __getitem__ index_select gather take take_along_dim masked_select masked_fill where
    index_add index_copy index_fill index_put scatter scatter_add scatter_reduce
    clone resolve_conj resolve_neg conj to_dense to_sparse long int bool
    add sub subtract rsub mul multiply div divide true_divide neg negative positive pow square sqrt
    rsqrt reciprocal abs absolute sign sgn exp expm1 log log1p log2 log10 sin cos tan tanh erf
    floor ceil round trunc remainder fmod clamp clip clamp_min clamp_max nan_to_num lerp addcmul
    addcdiv maximum minimum polar complex view_as_complex
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __div__ __truediv__ __rdiv__ __rtruediv__
    __neg__ __pos__ __abs__ __pow__ __rpow__ __matmul__ __rmatmul__ __invert__
    eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ equal allclose isclose isnan isinf
    isfinite logical_not __bool__ __float__ __int__ item tolist numpy __array__
    linear bilinear matmul mm bmm mv addmm addmv baddbmm einsum tensordot inner kron _sparse_mm
    smm spmm sparse_sampled_addmm cdist pdist dist pairwise_distance cosine_similarity
    sum nansum mean nanmean prod std var std_mean var_mean min max amin amax aminmax argmin argmax
    median quantile logsumexp cumsum all any count_nonzero nonzero unique sort argsort topk histc
    trace cov norm frobenius_norm renorm normalize linalg_norm linalg_vector_norm
    linalg_matrix_norm linalg_matmul linalg_vecdot linalg_svd linalg_svdvals linalg_qr linalg_pinv
    linalg_matrix_rank svd
    sigmoid logsigmoid log_sigmoid relu relu6 leaky_relu elu selu gelu silu softplus hardtanh
    softmax log_softmax dropout layer_norm rms_norm mse_loss l1_loss smooth_l1_loss huber_loss
    cross_entropy linear_cross_entropy embedding embedding_bag conv1d conv2d
    scaled_dot_product_attention numpy_T matrix_H
""")


def name_of(function: Any) -> str:
    """A property's getter has the property's name, and its setter "shape=", for example."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        of = function.__self__
        return str(getattr(of, "fget", of).__name__) + "=" * (name != "__get__")
    return name


def without_marks(name: str) -> tuple[str, bool]:
    """Such as "mul" for `mul_` and `__imul__`, and whether it works in place."""
    if name.startswith("__i") and name in ELEMENTWISE_WRITES:
        return name[3:-2], True
    return name.strip("_"), name.endswith("_") and not name.endswith("__")
