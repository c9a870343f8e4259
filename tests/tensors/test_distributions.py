import pytest
import torch
from diffusers import AutoencoderKL
from diffusers.models.autoencoders.autoencoder_oobleck import OobleckDiagonalGaussianDistribution
from diffusers.models.autoencoders.vae import IdentityDistribution
from torch import Tensor
from torch import distributions as d
from transformers.time_series_utils import AffineTransformed

from modelkit import concatenate, map_tensors, move_to, named_tensors, split
from tests.marks import needs_newer_compile


def squashed(p):
    transforms = [d.TanhTransform(cache_size=1), d.AffineTransform(p[0], p[1]).inv]
    return d.TransformedDistribution(d.Normal(p / 4, 0.1), transforms)


# Each is made from a positive (4, 4) tensor. It is square so that a parameter that the samples
# share looks like one with a batch dimension.
DISTRIBUTIONS = {
    "Normal": lambda p: d.Normal(p, 1.0),
    "Categorical": lambda p: d.Categorical(logits=p),
    "Bernoulli": lambda p: d.Bernoulli(probs=p / 2),
    "Geometric": lambda p: d.Geometric(probs=p / 2),
    "Beta": lambda p: d.Beta(p, p + 1),
    "Dirichlet": d.Dirichlet,
    "StudentT": lambda p: d.StudentT(p + 2, p),
    "Multinomial": lambda p: d.Multinomial(3, p),
    "OneHot": d.OneHotCategorical,
    "Gumbel": lambda p: d.Gumbel(p, p),
    "LogNormal": lambda p: d.LogNormal(p, p),
    "Relaxed": lambda p: d.RelaxedOneHotCategorical(torch.tensor(2.0), p),
    "Independent": lambda p: d.Independent(d.Normal(p, p), 1),
    "shared covariance": lambda p: d.MultivariateNormal(p, p @ p.T + torch.eye(4)),
    "low rank": lambda p: d.LowRankMultivariateNormal(p, p[:, :2], p[0]),
    "Wishart": lambda p: d.Wishart(p[0] + 20, torch.eye(4)),
    "mixture": lambda p: d.MixtureSameFamily(d.Categorical(p), d.Normal(p, p)),
    "transformed": squashed,
    "transformers": lambda p: AffineTransformed(d.Normal(p, p), p[:, :1], p[:, 1:2]),
}
each = pytest.mark.parametrize("make", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)


# torch's Wishart warns of every batch of samples.
pytestmark = pytest.mark.filterwarnings("ignore:Singular sample detected")


def parameters():
    return (torch.rand(4, 4) + 0.5).requires_grad_()


@each
def test_detach_and_move(make):
    q = make(parameters())
    value = q.sample()
    expected = q.log_prob(value)
    detached = map_tensors(Tensor.detach, q)
    assert (type(detached), detached.batch_shape) == (type(q), q.batch_shape)
    assert not detached.log_prob(value).requires_grad
    torch.testing.assert_close(detached.log_prob(value), expected)
    assert q.log_prob(value).requires_grad
    assert move_to(q, "cpu", dtype=torch.float64).log_prob(value.double()).dtype == torch.float64


@each
def test_split_and_concatenate(make):
    q = make(parameters())
    value = q.sample()
    parts = split(q, 3)
    assert [part.batch_shape[0] for part in parts] == [3, 1]
    assert [len(part.sample()) for part in parts] == [3, 1]
    scores = [part.log_prob(rows) for part, rows in zip(parts, value.split(3), strict=True)]
    torch.testing.assert_close(torch.cat(scores), q.log_prob(value))
    joined = concatenate(parts)
    assert (joined.batch_shape, joined.event_shape) == (q.batch_shape, q.event_shape)
    torch.testing.assert_close(joined.log_prob(value), q.log_prob(value))


def test_to_another_device_and_shape():
    q = d.Independent(d.Normal(torch.zeros(4, 3), 1), 1)
    assert move_to({"q": q}, "meta")["q"].sample().is_meta
    corner = map_tensors(lambda t: t[:2, :1], q)
    assert (corner.batch_shape, corner.event_shape, corner.sample().shape) == ((2,), (1,), (2, 1))
    assert list(dict(named_tensors({"q": d.Categorical(logits=torch.ones(2))}))) == ["q.logits"]


@pytest.mark.parametrize("used", [0, 1])
def test_what_only_one_batch_has_cached_is_left_out(used):
    logits = torch.rand(2, 2, 3)
    batches = [d.Categorical(logits=rows) for rows in logits]
    batches[used].entropy()
    torch.testing.assert_close(concatenate(batches).probs, logits.flatten(0, 1).softmax(1))


def test_a_parameter_without_a_batch_dimension_is_refused():
    def make(loc):
        return AffineTransformed(d.Normal(torch.zeros(2, 3), 1), loc)

    loc = torch.arange(3.0)
    with pytest.raises(ValueError, match=r"3 in q\.loc; 2 in q\.transforms"):
        concatenate([{"q": make(loc)}] * 2)
    assert torch.equal(concatenate([make(loc.expand(2, 3))] * 2).mean, loc.expand(4, 3))


def test_one_distribution_for_the_whole_batch_is_a_constant():
    def make(scale):
        return {
            "x": torch.ones(3),
            "prior": d.MultivariateNormal(torch.zeros(3), torch.eye(3) * scale),
        }

    assert [part["prior"].sample().shape for part in split(make(1), 2)] == [(3,)] * 2
    assert concatenate([make(1), make(1)])["prior"].mean.shape == (3,)
    with pytest.raises(ValueError, match=r"^prior\.covariance_matrix is .* in batch 1"):
        concatenate([make(1), make(2)])


@needs_newer_compile
def test_inside_a_compiled_function():
    def place(q):
        return move_to(q, "cpu", dtype=torch.float64).mean

    q = d.Normal(torch.zeros(2), 1)
    assert torch.compile(place, fullgraph=True, backend="eager")(q).dtype == torch.float64


def test_a_vaes_posterior():
    vae, x = AutoencoderKL(), torch.rand(3, 3, 8, 8)
    whole = vae.encode(x)
    detached = map_tensors(Tensor.detach, whole)
    assert detached.latent_dist is detached["latent_dist"]
    assert not any(getattr(v, "requires_grad", 0) for v in vars(detached.latent_dist).values())
    assert whole.latent_dist.sample().requires_grad
    joined = concatenate(vae.encode(part) for part in split(x, 2))
    assert type(joined) is type(whole)
    torch.testing.assert_close(joined.latent_dist.kl(), whole.latent_dist.kl())


@pytest.mark.parametrize("cls", [IdentityDistribution, OobleckDiagonalGaussianDistribution])
def test_diffusers_other_distributions(cls):
    assert move_to(cls(torch.ones(1, 2, 2)), "meta").mode().is_meta
