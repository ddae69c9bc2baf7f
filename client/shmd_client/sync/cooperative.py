from shmd_client.memory.waits import wait_while as wait_while
