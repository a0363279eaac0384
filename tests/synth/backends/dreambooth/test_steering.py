import pytest
from hypothesis import given
from hypothesis import strategies as st

from agespan.config.synthesis import PersonalizeSettings, SampleSettings
from agespan.manifests.age_groups import AgeTarget
from agespan.synth.backends.dreambooth.steering import AgeSteering

STEERING = AgeSteering(PersonalizeSettings(), SampleSettings(steering=0.2), source_age=30)


@pytest.mark.parametrize(
    ("target", "expected_strength"),
    [
        (AgeTarget.from_age(70), 0.4),
        (AgeTarget.from_age(40), 0.2),
        (AgeTarget.from_age(29), -0.0632),
        (AgeTarget("child"), -0.2898),
    ],
)
def test_initial_strength_is_proportional_to_square_root_of_age_gap(target, expected_strength):
    assert STEERING.compute_initial_strength(target) == pytest.approx(expected_strength, abs=1e-4)


@pytest.mark.parametrize(
    ("target", "strength", "expected_age"),
    [
        (AgeTarget.from_age(70), 0.4, 55),
        (AgeTarget.from_age(40), 0.2, 40),
        (AgeTarget.from_age(29), -0.06, 20),
        (AgeTarget("child"), -0.29, 9),
    ],
)
def test_request_steers_over_clamped_age_gap(target, strength, expected_age):
    request = STEERING.make_sample_request(target, 0, strength)
    expected_prompts = ("photo of a person as 30-year-old", f"photo of a person as {expected_age}-year-old")
    assert request.steering_prompts == expected_prompts
    assert request.steering_strength == abs(strength)


def test_younger_steering_scales_only_younger_targets():
    steering = AgeSteering(PersonalizeSettings(), SampleSettings(steering=0.2, younger_steering=0.5), source_age=30)
    assert steering.compute_initial_strength(AgeTarget.from_age(20)) == pytest.approx(-0.1)
    assert steering.compute_initial_strength(AgeTarget.from_age(40)) == pytest.approx(0.2)


@pytest.mark.parametrize(("source_age", "expected_ages"), [(20, (20, 45)), (45, (35, 60)), (70, (35, 60))])
def test_prompts_stay_below_max_steering_age(source_age, expected_ages):
    steering = AgeSteering(PersonalizeSettings(), SampleSettings(max_steering_age=60), source_age)
    request = steering.make_sample_request(AgeTarget("old"), 0, 0.3)
    assert request.steering_prompts == tuple(f"photo of a person as {age}-year-old" for age in expected_ages)


@pytest.mark.parametrize(
    ("target", "expected_interval"),
    [(AgeTarget("old"), (69.5, 80)), (AgeTarget("teenager"), (15, 25.5)), (AgeTarget.from_age(50), (50, 50))],
)
def test_age_interval_has_margin_at_end_nearer_source_age(target, expected_interval):
    assert STEERING.compute_age_interval(target) == expected_interval


def test_unaged_target_is_not_steered():
    assert STEERING.compute_initial_strength(AgeTarget()) == 0


def test_correction_can_reverse_direction():
    strength = STEERING.correct_strength(0.01, age_error=9)
    request = STEERING.make_sample_request(AgeTarget.from_age(31), 0, strength)
    assert request.steering_prompts[1] == "photo of a person as 20-year-old"


@given(st.floats(-1, 1), st.floats(0.01, 90), st.sampled_from([-1, 1]))
def test_correction_opposes_age_error_and_is_bounded(strength, error_years, sign):
    change = STEERING.correct_strength(strength, sign * error_years) - strength
    assert 0.0299 < -sign * change < 0.0601
