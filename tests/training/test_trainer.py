import copy

import pytest
import torch
from monai.data import DataLoader

from monai_apps.base.errors import UserError
from monai_apps.networks import TileLoss
from monai_apps.training.handlers import WeightAverage
from monai_apps.training.trainer import TileTrainer


def trainer(network, images, **settings):
    data = [{"image": image, "label": number % 2} for number, image in enumerate(images)]
    return TileTrainer(
        seed=0,
        device=torch.device("cpu"),
        train_data_loader=DataLoader(data, batch_size=10),
        network=network,
        optimizer=torch.optim.SGD(network.parameters(), 0.5),
        loss_function=TileLoss(),
        **{"max_epochs": 2, **settings},
    )


def test_accumulation_gives_the_step_of_the_whole_batch():
    images, whole = torch.randn(10, 4), torch.nn.Linear(4, 2)
    start, in_parts = whole.weight.clone(), copy.deepcopy(whole)
    trainer(whole, images).run()
    trainer(in_parts, images, tiles_per_pass=3).run()
    assert torch.allclose(whole.weight, in_parts.weight, atol=1e-6)
    assert not torch.allclose(whole.weight, start)


def test_max_steps_counts_across_epochs():
    engine = trainer(torch.nn.Linear(4, 2), torch.randn(30, 4), max_epochs=9, max_steps=4)
    engine.run()
    assert engine.state.iteration == 4


def test_a_nan_loss_stops_with_its_cause():
    with pytest.raises(UserError, match=r"loss became nan.*lower --learning_rate"):
        trainer(torch.nn.Linear(4, 2), torch.full((10, 4), torch.inf)).run()


def test_the_average_warms_up_as_tensorflows():
    network = torch.nn.Linear(4, 2)
    start, average = network.weight.clone(), WeightAverage(network, 0.9999)
    trainer(network, torch.randn(10, 4), max_epochs=1, train_handlers=[average]).run()
    assert torch.allclose(average.module.weight, 2 / 11 * start + 9 / 11 * network.weight)
