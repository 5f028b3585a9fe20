import pytest

from maitre.dialects.quotas import Quota, quota_in_error, quota_in_headers

NOW = 1_800_000_000  # 2027-01-15 08:00 UTC
SOON, LATER = NOW + 3600, NOW + 86400


def unified(status, short, long, **more):
    said = {"status": status, "5h-utilization": short, "5h-reset": SOON, "7d-utilization": long, "7d-reset": LATER}
    return {
        f"anthropic-ratelimit-unified-{name.replace('_', '-')}": str(value) for name, value in (said | more).items()
    }


def codex(short, long, **more):
    said = {"primary-used-percent": short, "primary-reset-at": SOON}
    said |= {"secondary-used-percent": long, "secondary-reset-at": LATER}
    return {f"x-codex-{name.replace('_', '-')}": str(value) for name, value in (said | more).items()}


@pytest.mark.parametrize(
    ("headers", "quota"),
    [
        ({}, None),
        ({"anthropic-ratelimit-requests-remaining": "0", "x-ratelimit-remaining-tokens": "0"}, None),
        (unified("allowed", 0.25, 0.5, reset=SOON), Quota(0.5, LATER)),
        (unified("allowed_warning", 1.02, 0.5), Quota(1, SOON)),
        (unified("rejected", 1, 1, reset=SOON), Quota(1, LATER, capped=True)),
        (unified("rejected", 0.2, 0.5, reset=NOW + 5), Quota(1, NOW + 5, capped=True)),
        (unified("rejected", 1, 0.5, overage_status="rejected"), Quota(1, SOON, capped=True)),
        (unified("rejected", 1, 0.5, overage_status="allowed"), Quota(1, SOON, overage=True)),
        (unified("allowed", 0.5, 0.1, overage_status="allowed"), Quota(0.5, SOON)),
        (unified("allowed", "nan", "x", reset="1e30"), Quota()),
        (codex(75, 50), Quota(0.75, SOON)),
        (codex(100, 100.0, credits_has_credits=False), Quota(1, LATER, capped=True)),
        (codex(100, 10, credits_has_credits=True), Quota(1, SOON, overage=True)),
        (codex(10, 5, primary_reset_at=NOW - 1), Quota(0.1)),
        (codex("", -1), None),
    ],
)
def test_headers(headers, quota):
    assert quota_in_headers(headers, NOW) == quota


@pytest.mark.parametrize(
    ("error", "resets"),
    [
        ({"type": "usage_limit_reached", "resets_at": SOON}, SOON),
        ({"type": "usage_limit_reached", "resets_in_seconds": 3600}, SOON),
        ({"type": "usage_limit_reached", "resets_at": 10**400}, None),
        ({"code": "1308", "message": "Your limit will reset at 2027-01-15 17:00:00"}, SOON),
        ({"code": 1310, "message": "Your limit will reset at 2027-99-99 17:00:00"}, None),
    ],
)
def test_a_plan_cap(error, resets):
    assert quota_in_error(429, error, NOW) == Quota(1, resets, capped=True)


@pytest.mark.parametrize(
    "error", [None, {}, {"code": "1302"}, {"type": "rate_limit_error", "message": "usage_limit_reached"}]
)
def test_other_refusals_are_no_cap(error):
    assert quota_in_error(429, error, NOW) is None
