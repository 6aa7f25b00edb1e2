"""An AWS Lambda handler for the wheel of digits.keras. docs/deploying.md shows how to pack it."""

import json

import digits


def handler(event, context):
    """Answers a request whose body is {"pixels": [[64 numbers], ...]}."""
    try:
        probabilities = digits.predict(json.loads(event["body"])["pixels"])
    except (ValueError, KeyError, TypeError) as error:  # digits.InputError is a ValueError
        return {"statusCode": 400, "body": json.dumps({"error": str(error)})}
    return {"statusCode": 200, "body": json.dumps({"digits": probabilities.argmax(axis=1).tolist()})}


if __name__ == "__main__":
    upright_line = [0, 0, 0, 16, 16, 0, 0, 0] * 8
    print(handler({"body": json.dumps({"pixels": [upright_line]})}, None))
