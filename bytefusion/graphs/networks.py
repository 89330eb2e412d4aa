"""The ONNX form of each component. Inputs and outputs are as models/components.py declares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from bytefusion.graphs.blocks import downsample, norm_silu_conv, resnet, spatial_attention, upsample
from bytefusion.graphs.layers import Layers
from bytefusion.graphs.parts import HINT
from bytefusion.models.components import CONTROL, RESIDUAL

Values = Mapping[str, str]


def unet(layers: Layers, model: Any, inputs: Values) -> list[str]:
    residuals = [value for name, value in inputs.items() if name.startswith(RESIDUAL)]
    time, context = _conditions(layers, model, inputs)
    return [unet_blocks(layers, model, inputs["sample"], time, context, residuals)]


def controlnet(layers: Layers, model: Any, inputs: Values) -> list[str]:
    """At a scale of 1."""
    reader, hint = model.controlnet_cond_embedding, inputs[CONTROL]
    for conv in (reader.conv_in, *reader.blocks):
        hint = layers.silu(conv, layers.conv(conv, hint))
    hint = layers.results[HINT] = layers.conv(reader.conv_out, hint)
    first = layers.op(model, "Add", layers.conv(model.conv_in, inputs["sample"]), hint)
    maps = _way_down(layers, model, first, *_conditions(layers, model, inputs))
    convs = (*model.controlnet_down_blocks, model.controlnet_mid_block)
    return [layers.conv(conv, x) for conv, x in zip(convs, maps, strict=True)]


def embedding(layers: Layers, block: Any, x: str) -> str:
    return layers.linear(block.linear_2, layers.silu(block, layers.linear(block.linear_1, x)))


def unet_blocks(
    layers: Layers,
    model: Any,
    sample: str,
    time: str,
    context: str | None,
    residuals: Sequence[str] = (),
) -> str:
    maps = _way_down(layers, model, layers.conv(model.conv_in, sample), time, context)
    if residuals:
        maps = [layers.op(model, "Add", *pair) for pair in zip(maps, residuals, strict=True)]
    *skips, x = maps
    for block in model.up_blocks:
        for index in range(len(block.resnets)):
            joined = layers.op(block, "Concat", x, skips.pop(), axis=1)
            x = _stage(layers, block, index, joined, time, context)
        for sampler in block.upsamplers or ():
            x = upsample(layers, sampler, x, like=skips[-1])
    return norm_silu_conv(layers, model.conv_norm_out, model.conv_out, x)


def vae_decoder(layers: Layers, model: Any, inputs: Values) -> list[str]:
    decoder = model.decoder
    x = layers.conv(decoder.conv_in, layers.conv(model.post_quant_conv, inputs["latents"]))
    x = _middle(layers, decoder.mid_block, x)
    for block in decoder.up_blocks:
        for inner in block.resnets:
            x = resnet(layers, inner, x)
        for sampler in block.upsamplers or ():
            x = upsample(layers, sampler, x)
    return [norm_silu_conv(layers, decoder.conv_norm_out, decoder.conv_out, x)]


def vae_encoder(layers: Layers, model: Any, inputs: Values) -> list[str]:
    """Ends at the latents' distribution. Sampling is the caller's, so the graph is repeatable."""
    encoder = model.encoder
    x = layers.conv(encoder.conv_in, inputs["image"])
    for block in encoder.down_blocks:
        for inner in block.resnets:
            x = resnet(layers, inner, x)
        for sampler in block.downsamplers or ():
            x = downsample(layers, sampler, x)
    x = _middle(layers, encoder.mid_block, x)
    x = norm_silu_conv(layers, encoder.conv_norm_out, encoder.conv_out, x)
    return layers.halves(model.quant_conv, layers.conv(model.quant_conv, x), axis=1)


def text_encoder(layers: Layers, model: Any, inputs: Values) -> list[str]:
    """SDXL reads the last layer but one, so the last is left out."""
    return _clip_states(layers, model, inputs["input_ids"], model.encoder.layers[:-1])[-1:]


def text_encoder_2(layers: Layers, model: Any, inputs: Values) -> list[str]:
    text, ids = model.text_model, inputs["input_ids"]
    *_, hidden, last = _clip_states(layers, text, ids, text.encoder.layers)
    # The pooled state is the end token's. Under the legacy id 2, that is the largest id.
    if text.eos_token_id != 2:
        end = layers.graph.tensor("end_token", torch.tensor(text.eos_token_id, dtype=torch.int32))
        ids = layers.op(text, "Equal", ids, end)
    position = layers.op(text, "ArgMax", layers.graph.cast("model", ids, torch.int32), axis=1)
    pooled = layers.op(text, "GatherND", last, position, batch_dims=1)
    pooled = layers.layer_norm(text.final_layer_norm, pooled)
    return [hidden, layers.linear(model.text_projection, pooled)]


def _conditions(layers: Layers, model: Any, inputs: Values) -> tuple[str, str]:
    """The time embedding and the prompt, as the blocks read them."""
    added = layers.op(model, "Concat", inputs["text_embeds"], inputs["size_features"], axis=1)
    embeddings = (
        embedding(layers, model.time_embedding, inputs["time_features"]),
        embedding(layers, model.add_embedding, added),
    )
    time = layers.silu(model, layers.op(model, "Add", *embeddings))
    context = inputs["encoder_hidden_states"]
    if layers.lowering.token_rows:
        context = layers.op(model, "Transpose", context, perm=[1, 0, 2])
    return time, context


def _way_down(layers: Layers, model: Any, first: str, time: str, context: str | None) -> list[str]:
    """The skip connections, and then the middle block's output."""
    skips = [first]
    for block in model.down_blocks:
        for index in range(len(block.resnets)):
            skips.append(_stage(layers, block, index, skips[-1], time, context))
        for sampler in block.downsamplers or ():
            skips.append(downsample(layers, sampler, skips[-1]))
    if model.mid_block is None:
        return [*skips, skips[-1]]
    return [*skips, _middle(layers, model.mid_block, skips[-1], time, context)]


def _stage(layers: Layers, block: Any, index: int, x: str, time: str, context: str | None) -> str:
    x = resnet(layers, block.resnets[index], x, time)
    if hasattr(block, "attentions"):
        x = spatial_attention(layers, block.attentions[index], x, context)
    return x


def _middle(
    layers: Layers, block: Any, x: str, time: str | None = None, context: str | None = None
) -> str:
    x = resnet(layers, block.resnets[0], x, time)
    for attention, inner in zip(block.attentions, block.resnets[1:], strict=True):
        if attention is not None:
            x = spatial_attention(layers, attention, x, context)
        x = resnet(layers, inner, x, time)
    return x


def _clip_states(layers: Layers, model: Any, ids: str, blocks: Any) -> list[str]:
    """The embeddings, then each block's output."""
    embeddings, config = model.embeddings, model.config
    x = layers.op(embeddings, "Gather", layers.parameter(embeddings.token_embedding, "weight"), ids)
    x = layers.op(embeddings, "Add", x, layers.parameter(embeddings.position_embedding, "weight"))
    length = config.max_position_embeddings
    causal = layers.constant(model, torch.full((1, 1, length, length), -3e4).triu(1))
    states = [x]
    for block in blocks:
        attention, mlp = block.self_attn, block.mlp
        y = layers.layer_norm(block.layer_norm1, x)
        qkv = [layers.linear(getattr(attention, f"{part}_proj"), y) for part in "qkv"]
        y = layers.attend(attention, qkv, config.num_attention_heads, attention.head_dim, causal)
        x = layers.op(block, "Add", x, layers.linear(attention.out_proj, y))
        y = layers.linear(mlp.fc1, layers.layer_norm(block.layer_norm2, x))
        if config.hidden_act == "gelu":
            y = layers.op(mlp, "Gelu", y)
        else:
            gate = layers.op(mlp, "Sigmoid", layers.op(mlp, "Mul", y, layers.constant(mlp, 1.702)))
            y = layers.op(mlp, "Mul", y, gate)
        x = layers.op(block, "Add", x, layers.linear(mlp.fc2, y))
        states.append(x)
    return states


NETWORKS: dict[str, Callable[[Layers, Any, Values], list[str]]] = {
    network.__name__: network
    for network in (text_encoder, text_encoder_2, unet, controlnet, vae_decoder, vae_encoder)
}
