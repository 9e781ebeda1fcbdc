import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image

import vlmscope as vs
from support.subjects import shared
from vlmscope import Graph, Read, ops, tokens


def test_a_spot_lights_up_where_it_lies_in_the_picture():
    model, blank = shared("qwen2_5_vl").model, Image.new("RGB", (240, 120), "grey")
    spotted = blank.copy()
    spotted.paste("red", (180, 10, 210, 40))
    data = vs.Samples(image=[blank, spotted], prompt="?")
    hidden = model.run(Graph(x=Read("vision.embed", tokens.right())), data)["x"]
    change = abs(hidden[1] - hidden[0].values).sum("feature")
    figure = vs.overlay(spotted, model.token_table("vision.embed", data[1]), change)
    drawn = figure.axes[0].images[1].get_array()
    plt.close(figure)
    assert drawn.mask[:, :110].all() and not drawn.mask[:, 130:].any()
    y, x = np.nonzero(drawn.filled(0) > drawn.max() / 2)
    assert (x.mean(), y.mean()) == pytest.approx((195, 25), abs=10)


def test_tokens_of_several_pictures_are_refused(vlm):
    norms = vlm.model.run(Graph(x=Read("llm.0", tokens.visual, ops.Norm())), vlm.data[2])["x"]
    with pytest.raises(ValueError, match="several pictures"):
        vs.overlay(vlm.data.pictures(2)[0], vlm.model.token_table("llm.0", vlm.data[2]), norms)
