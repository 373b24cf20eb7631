"""A Python service for the interoperation tests. It reads "VERB KEY" and answers with one line."""

import sys

import redis

client = redis.Redis.from_url(sys.argv[1], decode_responses=True)
lock = client.lock("k", timeout=30, sleep=0.002)
print("ready")
for line in sys.stdin:
    verb = line.split()[0]
    if verb == "try":
        print(str(lock.acquire(blocking=False)).lower())
    elif verb == "unlock":
        try:
            lock.release()
            print("unlocked")
        except redis.exceptions.ResponseError as error:
            print(str(error).split()[0])
    elif verb == "count":
        # Adds to "count" by a read and then a write, until "stop" is set.
        turns = 0
        while not client.exists("stop"):
            with lock:
                client.set("count", int(client.get("count")) + 1)
            turns += 1
        print(turns)
