"""moto's S3 server on loopback, with a made-up key. A test can watch its requests, hold them up, or take it down."""

import logging
import os
import threading
import uuid

import boto3
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

KEY, SECRET = "AKIAMADEUPFORTESTS00", "made-up-secret-that-no-file-may-hold"
logging.getLogger("werkzeug").setLevel(logging.ERROR)


class Bucket:
    def __init__(self):
        self.name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.name}"
        self.is_down = False
        self.before_write = lambda name: True  # gets the object's name, and returns whether it is to arrive
        self.written, self.read = [], []
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        endpoint = f"http://127.0.0.1:{self._server.port}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }
        self._client = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self._client.create_bucket(Bucket=self.name)
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, request, respond):
        name = request["PATH_INFO"].removeprefix(f"/{self.name}/")
        is_write = request["REQUEST_METHOD"] == "PUT"
        if self.is_down or (is_write and not self.before_write(name)):
            respond("403 Forbidden", [("Connection", "close")])  # a client would try a 503 again for seconds
            return [b"<Error><Code>AccessDenied</Code><Message>planted outage</Message></Error>"]
        if is_write:
            self.written.append(name)
        elif request["REQUEST_METHOD"] == "GET" and not request["QUERY_STRING"]:
            self.read.append(name)
        return self._moto(request, respond)

    def put(self, name, content):
        self._client.put_object(Bucket=self.name, Key=name, Body=content)

    def delete(self, name):
        self._client.delete_object(Bucket=self.name, Key=name)

    def contents(self):
        names = [entry["Key"] for entry in self._client.list_objects_v2(Bucket=self.name).get("Contents", [])]
        return {name: self._client.get_object(Bucket=self.name, Key=name)["Body"].read() for name in names}
