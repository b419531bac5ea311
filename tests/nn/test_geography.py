import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpoi.nn import GeographyEncoder
from fastpoi.nn.geography import quadkeys
from tests.nn.batches import SIZE, draw_batch, results, shaken
from tests.ops.cpu_cases import assert_near, opcheck, quick


def digits(latitude, longitude, level):
    key = quadkeys(torch.tensor([latitude, longitude], dtype=torch.float64), level).item()
    return "".join(str(key >> 2 * place & 3) for place in reversed(range(level)))


@pytest.mark.parametrize(
    ("latitude", "longitude", "key"),
    [
        (10, -10, "0"),
        (10, 10, "1"),
        (-10, -10, "2"),
        (-10, 10, "3"),
        (-50, -20, "213"),  # column 3 = 011 and row 5 = 101
        (90, -180, "0" * 30),
        (-90, 179.99999999, "3" * 30),
        (10, 180, "02"),
        (10, 350, "03"),
    ],
)
def test_quadkeys_of_known_tiles(latitude, longitude, key):
    assert digits(latitude, longitude, len(key)) == key


@quick
@given(st.floats(-85, 85), st.floats(-180, 179.999), st.integers(1, 30))
def test_a_place_lies_inside_its_tile(latitude, longitude, level):
    key = [int(digit) for digit in digits(latitude, longitude, level)]
    column, row = (sum((digit >> bit & 1) / 2**place for place, digit in enumerate(key, 1)) for bit in (0, 1))
    north, south = (math.degrees(math.atan(math.sinh(math.pi * (1 - 2 * y)))) for y in (row, row + 2**-level))
    assert south - 1e-9 <= latitude <= north + 1e-9
    assert column - 1e-12 <= (longitude + 180) / 360 <= column + 2**-level + 1e-12


@pytest.mark.parametrize("num_layers", [1, 2])
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_encoder_is_the_mean_of_stock_layers_over_the_quadkeys_grams(num_layers, norm_first):
    encoder = shaken(GeographyEncoder(SIZE, 14, 3, num_layers, norm_first=norm_first, dropout=0.5))
    assert not torch.equal(encoder(torch.ones(2)), encoder(torch.ones(2)))
    encoder.eval()
    coords = draw_batch()[1].coords.flatten(0, 1)
    keys = [digits(*place, 14) for place in coords.tolist()]
    assert 1 < len(set(keys)) < len(keys)
    x = encoder.grams[torch.tensor([[int(key[i : i + 3], 4) for i in range(12)] for key in keys])] + encoder.positions
    stock = torch.nn.TransformerEncoderLayer(SIZE, 1, SIZE, 0.0, batch_first=True, norm_first=norm_first)
    for layer in encoder.layers:
        x = torch.func.functional_call(stock, dict(layer.named_parameters()), x)
    assert_near(results(encoder, encoder(coords)), results(encoder, x.mean(1)))


def test_masked_places_come_out_zero_even_if_nan():
    encoder, (_, visits) = GeographyEncoder(SIZE), draw_batch()
    visits.coords[~visits.mask] = torch.nan
    out = encoder(visits.coords, visits.mask)
    assert not out[~visits.mask].any()
    torch.testing.assert_close(out[visits.mask], encoder(visits.coords[visits.mask]))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_one_place_or_none_is_encoded(shape):
    assert GeographyEncoder(SIZE)(torch.zeros(*shape, 2)).shape == (*shape, SIZE)


def test_mistakes_are_named():
    encoder = GeographyEncoder(SIZE)
    for message, call in (
        ("latitude", lambda: encoder(torch.tensor([[95.0, 0.0]]))),
        ("float16", lambda: encoder(torch.zeros(1, 2).half())),
        ("coords", lambda: encoder(torch.zeros(1, 3))),
        ("mask", lambda: encoder(torch.zeros(3, 3, 2), torch.ones(3, dtype=torch.bool))),
        ("level is 31", lambda: GeographyEncoder(SIZE, level=31)),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_the_tile_op_passes_opcheck():
    opcheck(lambda: GeographyEncoder(SIZE)(torch.rand(2, 4, 2).transpose(0, 1)), others=["tiles"])
