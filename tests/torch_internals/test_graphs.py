import torch
from torch import nn

from modelkit._torch import graphs


def test_the_compiler_calls_a_marked_function():
    def untraceable():
        torch._dynamo.graph_break()
        return 2

    graphs.called_not_traced(untraceable)
    double = torch.compile(lambda x: x * untraceable(), backend="eager", fullgraph=True)
    assert double(torch.ones(())) == 2


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(2)

    def forward(self, x):
        return x * self.scale


def test_a_scripted_modules_attributes_and_graphs():
    scripted = torch.jit.script(Scaled())
    assert dict(graphs.script_attributes(scripted))["scale"] is scripted.scale
    (graph,) = graphs.script_graphs(scripted)
    assert "aten::mul" in str(graph)


def test_packed_weights():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
    assert graphs.is_packed_weight(model[0]._packed_params._packed_params)
    assert not graphs.is_packed_weight(model[0].weight())


def test_a_registered_class_is_flattened_with_its_keys():
    class Box:
        pass

    graphs.register_pytree_node(
        Box,
        lambda box: ([1], None),
        lambda values, context: Box(),
        flatten_with_keys_fn=lambda box: ([(graphs.MappingKey("a"), 1)], None),
    )
    ((path, leaf),) = torch.utils._pytree.tree_leaves_with_path(Box())
    assert (torch.utils._pytree.keystr(path), leaf) == ("['a']", 1)
    node = graphs.pytree_node(Box)
    assert node.flatten_fn(Box()) == ([1], None)
    assert node.flatten_with_keys_fn(Box())[0][0][0].key == "a"
    assert (type(node.unflatten_fn([1], None)), graphs.pytree_node(Scaled)) == (Box, None)
