"""The private names exist and still mean what we take them to. tests/api checks their effect on real clusters."""

import inspect
import os

from ray._private import node, ray_constants, services, state, worker

from rayresume.executor.ray import ray_private


def test_loopback_only_holds_while_it_is_entered_and_no_longer(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    start_api_server = node.Node.start_api_server
    with ray_private.loopback_only():
        assert services.get_node_ip_address() == "127.0.0.1" and os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert node.Node.start_api_server is not start_api_server
    assert ray_constants.ENABLE_RAY_CLUSTER and "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)


def test_the_error_feed_is_looked_up_when_ray_connects():
    assert "target=listen_error_messages" in inspect.getsource(worker.connect)
    feed = worker.listen_error_messages
    with ray_private.no_error_feed():
        assert worker.listen_error_messages is not feed


def test_rays_crash_handler_has_a_switch():
    with ray_private.own_signals():
        assert ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER
    assert not ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER


def test_the_global_state_has_what_we_ask_of_it():
    assert callable(state.state.get_draining_nodes) and callable(state.state.get_max_resources_from_cluster_config)


def test_a_serve_replica_listens_on_its_nodes_address(monkeypatch):
    from ray.serve._private import replica

    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda server, address: address)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    ray_private.confine_serve_replica()
    assert replica.add_port_to_grpc_server(None, "[::]:0") == "127.0.0.1:0"
