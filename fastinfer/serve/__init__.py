"""`fastinfer serve`: TensorFlow Serving's API and the Open Inference Protocol.

launch ──▶ supervisor ──▶ worker, which has three parts:

connection ──▶ http ──▶ tf_rest, open_inference ──┐
grpc_server ──▶ tf_grpc, open_inference_grpc ─────┼──▶ version ──▶ servable ──▶ batching
repository ──▶ loader, which makes each version ──┘
"""
