"""The store in PostgreSQL. Only `storage` itself may import this, once it has found psycopg."""
