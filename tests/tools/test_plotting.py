import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.testing import assert_close

import kan_kernels as kk


def test_plot_draws_each_edges_curve():
    model = nn.Sequential(kk.KANLinear(2, 3), nn.Tanh(), kk.DimwiseKANLinear(3, 1))
    model[0].prune_edges(float(model[0].edge_strengths().min()) * 1.001)
    figure = kk.plot(model, torch.randn(50, 2))
    figure.canvas.draw()
    assert sum(len(axes.lines) == 2 for axes in figure.axes) == 5 + 3
    x, y = (torch.tensor(values) for values in figure.axes[-1].lines[1].get_data())
    assert_close(model[2].edge_functions(x)[:, 0, 2], y.float())
    plt.close(figure)


def test_plot_of_a_wide_layer_shows_its_strongest_inputs():
    layer = kk.KANLinear(784, 10)
    layer.weight.data[..., 600] *= 50
    figure = kk.plot(layer, most=4)
    assert len(figure.axes) == 4 * 4 + 2 and "in 600" in [axes.get_xlabel() for axes in figure.axes]
    plt.close(figure)
