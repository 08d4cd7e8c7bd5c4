"""The tests of jobs over gRPC, run again with this folder's fixtures, and what differs over HTTP."""

import numpy as np
import pytest
import tritonclient.grpc as grpc

from tests.deployment.relay import Relay
from tests.integration import test_bad_rows as bad_rows
from tests.integration import test_control as control
from tests.integration import test_outages as outages
from tests.integration import test_sequences as sequences
from tests.integration import test_tensors as tensors
from tests.models import UNAVAILABLE
from tests.rows import assert_doubled, numbered
from tests.waiting import eventually
from tritonq_workers.settings import ModelSettings
from tritonq_workers.triton.http.transport import HttpTransport
from tritonq_workers.triton.transport import InferRequest
from tritonq_workers.triton_url import TritonUrl

test_every_type = tensors.test_every_type_arrives_unchanged
test_text = tensors.test_text_arrives_unchanged
test_several_inputs_and_outputs = tensors.test_several_inputs_and_outputs_and_an_optional_one
test_what_the_model_cannot_take = tensors.test_what_the_model_cannot_take_fails_the_job
test_a_mistyped_model = tensors.test_a_mistyped_model_names_the_close_ones
test_no_batch_axis = tensors.test_a_model_with_no_batch_axis_gets_its_input_whole
test_a_declared_batch_size = tensors.test_a_batch_size_declares_that_axis_0_is_rows
test_different_shapes = tensors.test_rows_of_different_shapes_are_grouped_and_come_back_in_order
test_an_ensemble = tensors.test_an_ensemble

test_a_transient_error = bad_rows.test_a_transient_error_is_retried_chunk_by_chunk_with_backoff
test_invalid_input = bad_rows.test_invalid_input_is_never_retried
test_a_bad_row = bad_rows.test_a_bad_row_fails_its_job_by_number_in_tritons_words
test_skipped_rows = bad_rows.test_skipped_rows_keep_their_places
test_out_of_memory = bad_rows.test_halving_gets_past_out_of_memory
test_timeouts = bad_rows.test_single_rows_get_past_timeouts
test_a_bad_rows_neighbours = bad_rows.test_jobs_that_share_a_chunk_with_a_bad_row_succeed

test_an_outage_and_a_restart = outages.test_jobs_wait_for_a_triton_that_is_down_or_restarts
test_a_full_queue = outages.test_a_full_queue_in_triton_is_waited_out
test_cancel_and_retry = control.test_a_partial_result_and_a_retry_of_only_the_rest

test_the_reference_sequences = sequences.test_the_reference_case
test_fresh_sequence_ids = sequences.test_each_job_is_a_sequence_with_a_fresh_id_of_the_models_type
test_kept_sequence_ids = sequences.test_kept_labels_reach_the_model_and_equal_ones_take_turns
test_a_bad_step = sequences.test_a_bad_step_is_named_and_costs_only_its_sequence


def test_a_sequence_replays(site, journal):
    sequences.test_an_unfinished_sequence_replays_from_its_first_step(site, journal, "idled out")


def test_a_sequence_frees_its_slot(site, journal):
    sequences.test_cancellation_and_errors_free_the_slot(site, journal, (), "invalid_input")


def test_silent_connections_are_replaced_and_their_calls_go_on(site, triton, journal):
    relay = site.enter_context(Relay(triton.http_port))
    # With no retries and no timeout to speak of, only a new connection gets these jobs done.
    worker = site.worker(triton_url=f"http://{relay.url}", request_timeout=3600, retries=0)
    client, x = site.client(), numbered(64 * 20)
    steps = client.submit("running_sum", [1] * 20, parameters={"sleep": 0.05})
    batches = client.submit("double", x, parameters=journal.parameters(sleep=0.05))
    eventually(lambda: journal.calls() and steps.status().state == "running")
    relay.fall_silent()

    assert_doubled(batches.result(30), x)
    assert sequences.steps(steps.result(30)) == list(range(1, 21))
    log = worker.log.read_text()
    assert log.count("reconnecting") == 1
    assert "rows at fault" not in log


def test_a_model_that_asks_us_to_come_back_is_waited_for(client):
    job = client.submit("double", numbered(1, UNAVAILABLE))
    eventually(lambda: "cannot take the call now (come back later)" in outages.detail(job))
    job.cancel()


def test_classes_are_those_that_triton_gives_directly(triton):
    x = np.float32([[3, 9, 5], [7, 1, 2]])
    with grpc.InferenceServerClient(triton.url) as direct:
        given = grpc.InferInput("X", x.shape, "FP32").set_data_from_numpy(x)
        right = direct.infer("double", [given], outputs=[grpc.InferRequestedOutput("Y", class_count=2)])
    transport = HttpTransport(TritonUrl.parse(triton.http_url), triton.host, ModelSettings())
    request = InferRequest("double", "1", ["Y"], {}, inputs=[{"X": x}], class_count={"Y": 2})
    assert transport.infer(request, 30).result().outputs["Y"].tolist() == right.as_numpy("Y").tolist()


def test_tensors_with_no_elements(client):
    result = client.infer("echo", {"IN_FP32": np.ones((3, 0), np.float32)}, timeout=30)
    assert result["OUT_FP32"].shape == (3, 0)


@pytest.mark.parametrize("model", ["counter", "whole_counter"])
def test_a_decoupled_model_is_refused_with_the_remedy(client, model):
    error = client.submit(model, np.int32([[2]])).wait(30).error
    assert error.code == "model_error"
    assert f"model {model!r} is decoupled" in error.message
    assert f"gRPC port, in [models.{model}]" in error.message


def test_the_remedy_works_beside_http(site, triton):
    site.worker(models={"counter": {"triton_url": triton.url}})
    client = site.client()
    assert len(client.infer("counter", np.int32([[2]]), timeout=30).responses[0]) == 2
    assert_doubled(client.infer("double", numbered(1), timeout=30), numbered(1))
    eventually(lambda: {*client.stats().replicas} == {triton.url, triton.http_url})
