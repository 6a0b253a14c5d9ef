"""The shipped rules, under `promtool test rules`: each fires on its fault, and on no other."""

import json
import subprocess

import pytest
import yaml

from tests.support.prometheus import ALERTS, DASHBOARD, STORE, program

pytestmark = pytest.mark.server

RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
MODEL = {"namespace": "n", "job": "j", "model": "m"}
HITS, MISSES = (f'ctrserve_cache_{name}_total{{table="t"' for name in ("hits", "misses"))
UNKNOWN = 'ctrserve_unknown_ids_total{table="t"'
TOKENS, OOV = (f'ctrserve_{name}_total{{input="i"' for name in ("tokens", "oov_tokens"))
ANSWERED, REFUSED = (f'ctrserve_requests_total{{outcome="{o}"' for o in ("answered", "refused"))
SUCCESS, DURATION = (f'nv_inference_request_{n}{{version="1"' for n in ("success", "duration_us"))
FAILURE = 'nv_inference_request_failure{reason="REJECTED"'
FAST, SLOW, ALL = (f'ctrserve_batch_seconds_bucket{{le="{le}"' for le in ("0.1", "0.25", "+Inf"))
SHED = 'ctrserve_shed_requests_total{pid="1"'
BYTES = 'ctrserve_cache_bytes{pid="1"'
DELTA, OTHER_DELTA = (f'ctrserve_delta{{version="1",pid="{pid}"' for pid in (1, 2))
BROKEN = 'ctrserve_delta_fault{pid="1"'
ROWS, FETCHES, FETCH_SECONDS, UNAVAILABLE, DEFAULTED = (
    f'{STORE}{name}_total{{pid="1"'
    for name in ("rows", "fetches", "seconds", "failed_requests", "defaulted_ids")
)
BREAKERS = f'{STORE}open_breakers{{pid="1"'
NO_MEMORY = 'ctrserve_out_of_memory_batches_total{pid="1"'
UP, MODEL_FAULTS, PASSED_OVER = (
    f'ctrserve_{name}{{pod="p"'
    for name in ("model_up", "model_faults_total", "version_passed_over")
)

# What each series gains in a minute, but for UP its value. A third of the ids are always unknown,
# and of the strings out of vocabulary, which is no surge.
HEALTHY = {
    HITS: 900,
    MISSES: 100,
    UNKNOWN: 500,
    TOKENS: 1500,
    OOV: 500,
    ANSWERED: 600,
    REFUSED: 1,
    BYTES: 0,
    SHED: 0,
    SUCCESS: 600,
    FAILURE: 1,
    DURATION: 600 * 5_000,
    FAST: 600,
    SLOW: 600,
    ALL: 600,
    DELTA: 1,
    OTHER_DELTA: 1,
    BROKEN: 0,
    ROWS: 480,
    FETCHES: 120,
    FETCH_SECONDS: 0.9375,
    UNAVAILABLE: 1,
    DEFAULTED: 0.5,
    BREAKERS: 0,
    NO_MEMORY: 0,
    UP: 1,
    MODEL_FAULTS: 0,
    PASSED_OVER: 0,
}
# The gains during a fault, and the summary that it should give.
FAULTS = {
    "CtrserveHitRateDrop": ({HITS: 600, MISSES: 400}, "The cache hit rate of m fell to 60%"),
    "CtrserveUnknownIdSurge": ({UNKNOWN: 3000}, "75% of the ids for table t of m are unknown"),
    "CtrserveOutOfVocabularySurge": (
        {OOV: 900},
        "60% of the strings for input i of m are out of vocabulary",
    ),
    "CtrserveSlowRequests": ({DURATION: 600 * 80_000}, "A request to m takes 80ms on average"),
    "CtrserveSlowBatches": ({FAST: 0}, "One batch in 100 of m takes over 248.5ms"),
    "CtrserveErrors": ({FAILURE: 200}, "25% of the requests to m fail"),
    "CtrserveOverloaded": ({SHED: 601}, "m sheds 50% of its requests"),
    "CtrserveBadRequests": ({REFUSED: 150}, "m refuses 20% of its requests as invalid"),
    "CtrserveModelDown": ({UP: 0}, "A replica does not serve m"),
    "CtrserveModelFaults": ({MODEL_FAULTS: 1}, "A backend of m keeps dying or hanging"),
    "CtrserveVersionPassedOver": ({PASSED_OVER: 1}, "A version of m cannot be served"),
    "CtrserveOutOfMemory": ({NO_MEMORY: 1}, "Batches of m run out of memory"),
    "CtrserveDeltaFault": ({BROKEN: 1}, "A delta of m is damaged, missing or cannot be applied"),
    "CtrserveDeltaLag": ({OTHER_DELTA: 0}, "An instance of m is 15 deltas behind another"),
    "CtrserveStoreFailures": (
        {UNAVAILABLE: 601},
        "50% of the requests to m fail for rows that the store cannot give",
    ),
    "CtrserveStoreDefaults": (
        {DEFAULTED: 30},
        "2% of the ids for m read default vectors for want of the store",
    ),
    "CtrserveStoreNodeDown": (
        {BREAKERS: 1},
        "An instance of m cannot reach 20 of the store's nodes",
    ),
    "CtrserveSlowStore": (
        {FETCH_SECONDS: 15},
        "A fetch from the store for m takes 125ms on average",
    ),
}


def case(name, fault, *, before=HEALTHY, minutes=20, firing=None):
    """Make a test of an hour of `before` and then the fault, in which only `firing` may fire."""
    labels = ",".join(f'{key}="{value}"' for key, value in MODEL.items())

    def values(key, usual):
        changed = fault.get(key, usual)
        return (
            f"{usual}x59 {changed}x30" if key == UP else f"0+{usual}x59 {60 * usual}+{changed}x30"
        )

    series = [
        {"series": f"{key},{labels}}}", "values": values(key, usual)}
        for key, usual in before.items()
    ]
    checks = [{"eval_time": f"{60 + minutes}m", "alertname": alert} for alert in RULES]
    for check in checks:
        if check["alertname"] == firing:
            part = {"table": "t"} if UNKNOWN in fault else {"input": "i"} if OOV in fault else {}
            expected = {
                "exp_labels": MODEL | part | RULES[firing]["labels"],
                "exp_annotations": RULES[firing]["annotations"] | {"summary": FAULTS[firing][1]},
            }
            check["exp_alerts"] = [expected]
    return {"name": name, "interval": "1m", "input_series": series, "alert_rule_test": checks}


def promtool(cases, folder):
    tests = folder / "tests.yml"
    tests.write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    subprocess.run([program("promtool"), "test", "rules", tests], check=True, timeout=120)


def test_promtool_passes_the_rules(tmp_path):
    assert FAULTS.keys() == RULES.keys()
    everything = {key: gain for fault, _ in FAULTS.values() for key, gain in fault.items()}
    foreign = {key: gain for key, gain in HEALTHY.items() if key.startswith("nv_")}
    quiet = {UNAVAILABLE: 0, DEFAULTED: 0, TOKENS: 50, OOV: 50}
    local = {key: gain for key, gain in HEALTHY.items() if not key.startswith(STORE)}
    cases = [
        *(case(alert, fault, firing=alert) for alert, (fault, _) in FAULTS.items()),
        case("healthy", {}),
        case("no cache", {}, before=HEALTHY | {HITS: 0}),
        case("no store", {}, before=local),
        case("traffic stops", dict.fromkeys(HEALTHY, 0) | {UP: 1}),
        case("a trickle", {ANSWERED: 5, REFUSED: 0, HITS: 0, MISSES: 5, UNKNOWN: 50} | quiet),
        case("a blip", everything, minutes=4),
        case("another backend's model", everything, before=foreign),
    ]
    promtool(cases, tmp_path)


def test_the_dashboards_store_panels_show_the_right_figures(tmp_path):
    expected = {
        "Rows fetched": 8,
        "Rows per fetch": 4,
        "Mean fetch time": 1 / 128,
        "Requests failed by the store": 0.5,
        "Ids read as defaults": 16,
        "Open circuit breakers": 10,
    }
    checks = []
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        for query in (t["expr"] for t in panel.get("targets", ()) if STORE in t["expr"]):
            for name, value in (("$job", "j"), ("$model", "m"), ("$__rate_interval", "5m")):
                query = query.replace(name, value)
            sample = {"labels": '{model="m"}', "value": expected.pop(panel["title"])}
            exact = f"round({query}, 2 ^ -20)"  # promtool compares every bit
            checks.append({"expr": exact, "eval_time": "70m", "exp_samples": [sample]})
    assert not expected
    outage = case("panels", {UNAVAILABLE: 30, DEFAULTED: 960, BREAKERS: 1})
    promtool([outage | {"alert_rule_test": [], "promql_expr_test": checks}], tmp_path)
