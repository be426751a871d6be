"""Layers for the gradient benchmark, each as its users would write it in cinnpy, in PyTorch and in JAX."""

import carried_work
import jax
import jax.numpy as jnp
import torch

import cinnpy as cn

F = torch.nn.functional


def swiglu(x, gate, up, down):
    h = x @ gate
    return (h * cn.sigmoid(h) * (x @ up)) @ down


def swiglu_in_torch(x, gate, up, down):
    return (F.silu(x @ gate) * (x @ up)) @ down


def swiglu_in_jax(x, gate, up, down):
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def rms_norm(x, weight):
    return x * cn.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def rms_norm_in_torch(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def rms_norm_in_jax(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def cross_entropy(logits, labels):
    scores = cn.ops.log_softmax(logits)
    return cn.compute(labels.shape, lambda i: -scores[i, labels[i]], "loss").mean()


def cross_entropy_in_torch(logits, labels):
    return F.cross_entropy(logits, labels)


def cross_entropy_in_jax(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def convolution(x, w, stride):
    return cn.ops.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)


def convolution_in_torch(x, w, stride):
    return F.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)


def convolution_in_jax(x, w, stride):
    return jax.lax.conv(x, w, (stride,) * 2, [(w.shape[-1] // 2,) * 2] * 2)


def attention(q, k, v, causal):
    return cn.ops.attention(q, k, v, is_causal=causal)


def attention_in_torch(q, k, v, causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def attention_in_jax(q, k, v, causal):
    return jax.nn.dot_product_attention(*[x.swapaxes(1, 2) for x in (q, k, v)], is_causal=causal).swapaxes(1, 2)


def warp(image, grid):
    """Samples (batch, channels, height, width) at the pixels `grid`, (batch, height, width, 2), clamped to the edge."""
    height, width = image.shape[2:]

    def sample(b, c, i, j):
        x, y = cn.clamp(grid[b, i, j, 0], 0, width - 1), cn.clamp(grid[b, i, j, 1], 0, height - 1)
        left, top = cn.minimum(cn.floor(x), width - 2), cn.minimum(cn.floor(y), height - 2)
        u, v, column, row = x - left, y - top, cn.cast(left, "int32"), cn.cast(top, "int32")
        above, below = (image[b, c, r, column] * (1 - u) + image[b, c, r, column + 1] * u for r in (row, row + 1))
        return above * (1 - v) + below * v

    return cn.compute(image.shape, sample, "warped")


def warp_in_torch(image, grid):
    scale = grid.new_tensor([2 / (image.shape[3] - 1), 2 / (image.shape[2] - 1)])
    return F.grid_sample(image, grid * scale - 1, padding_mode="border", align_corners=True)


def warp_in_jax(image, grid):
    def plane(pixels, at):
        return jax.scipy.ndimage.map_coordinates(pixels, [at[..., 1], at[..., 0]], order=1, mode="nearest")

    return jax.vmap(jax.vmap(plane, (0, None)))(image, grid)


selective_scan = carried_work.selective_scan


def selective_scan_in_torch(x, delta, A, B, C):
    """A scan by doubling, which compiles in seconds where a loop over the steps takes many minutes."""
    decay, h = torch.exp(delta[..., None] * A), (delta * x)[..., None] * B[:, :, None]
    for shift in [1 << k for k in range((x.shape[1] - 1).bit_length())]:
        h = torch.cat([h[:, :shift], decay[:, shift:] * h[:, :-shift] + h[:, shift:]], 1)
        decay = torch.cat([decay[:, :shift], decay[:, shift:] * decay[:, :-shift]], 1)
    return (h * C[:, :, None]).sum(-1)


def selective_scan_in_jax(x, delta, A, B, C):
    def step(h, inputs):
        x, delta, B, C = inputs
        h = jnp.exp(delta[..., None] * A) * h + (delta * x)[..., None] * B[:, None]
        return h, (h * C[:, None]).sum(-1)

    start = jnp.zeros((x.shape[0], *A.shape), x.dtype)
    return jax.lax.scan(step, start, [each.swapaxes(0, 1) for each in (x, delta, B, C)])[1].swapaxes(0, 1)
