"""Stock models whose code depends on values."""

from unittest import mock

import pytest
import torch
import transformers as hf

from autopar.compiler import planning
from tests.frontend.test_values import Seeded
from tests.models import Lambda, text
from tests.parity import assert_same_step, pair

DECODER = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
IMAGE = 60


def listens():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [4], "num_conv_pos_embeddings": 4}
    sizes |= {name: 0.0 for name in hf.Wav2Vec2Config().to_dict() if name.endswith("dropout")}
    config = hf.Wav2Vec2Config(**sizes, num_conv_pos_embedding_groups=2, layerdrop=0.4, mask_time_length=2)
    compiled, plain = pair(hf.Wav2Vec2ForCTC(config).train())
    programs = set()
    for seed in range(4):
        labels = torch.randint(1, 32, (2, 4)).masked_fill(torch.arange(4) > torch.tensor([[seed], [3]]), -100)
        compiled.zero_grad(), plain.zero_grad()
        assert_same_step(Seeded(compiled, seed), Seeded(plain, seed), torch.randn(2, 80), labels=labels)
        programs.add(compiled.graphs[0])
    assert len(programs) == 1


def with_images(*rows):
    """Each row is a list of its images' heights and widths, in tokens."""
    ids = torch.randint(3, 50, (len(rows), 24))
    for row, images in zip(ids, rows, strict=True):
        start = 1
        for height, width in images:
            row[start : start + height * width] = IMAGE
            start += height * width + 1
    grid = torch.tensor([[1, 2 * height, 2 * width] for images in rows for height, width in images])
    batch = {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == IMAGE).long(), "image_grid_thw": grid}
    return batch | {"pixel_values": torch.randn(int(grid.prod(1).sum()), 3 * 2 * 4 * 4)}


def sees():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config = hf.Qwen3VLConfig(
        text_config=DECODER | {"rope_parameters": rope}, vision_config=vision, image_token_id=IMAGE
    )
    compiled, plain = pair(hf.Qwen3VLForConditionalGeneration(config))
    programs = []
    with mock.patch.object(planning, "search", wraps=planning.search) as solve:
        for rows in (
            ([(2, 2)], [(2, 2)]),
            ([(2, 3), (1, 2)], [(3, 3)]),
            ([(1, 4), (2, 2)], [(2, 3)]),
        ):
            assert_same_step(compiled, plain, **with_images(*rows))
            programs.append(compiled.graphs[0])
    assert programs[1] is programs[2]
    assert sum(len(call.args) == 2 for call in solve.call_args_list) <= 2, "one with given strategies is no solve"
    assert not any("forward" in entry.name for entry in compiled.plan.plain)


def scans():
    config = hf.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1, state_size=4)
    compiled, plain = pair(hf.MambaForCausalLM(config).train())
    assert_same_step(compiled, plain, **text())
    assert [entry.is_split for entry in compiled.plan.plain] == [True]


def denoises():
    import diffusers

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    model = diffusers.UNet2DModel(8, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)
    assert_same_step(*pair(model), torch.randn(4, 3, 8, 8), torch.randint(1000, (4,)))


@pytest.mark.parametrize("case", [listens, sees, scans, denoises])
def test_it_gives_the_plain_models_gradients(case, two):
    two.run(case)


def test_an_outputs_keys_stay_in_the_order_in_which_they_were_set():
    def forward(m, x):
        output = hf.modeling_outputs.BaseModelOutputWithPooling(x := m.layer(x), hidden_states=(x.tanh(),))
        output.pooler_output = x.sum(1)
        return output

    x = torch.randn(2, 4)
    ours, theirs = (model(x) for model in pair(Lambda(forward, layer=torch.nn.Linear(4, 4))))
    assert list(ours) == list(theirs) and ours.attentions is None
    torch.testing.assert_close((ours[2], ours.pooler_output), (theirs[2], theirs.pooler_output))
