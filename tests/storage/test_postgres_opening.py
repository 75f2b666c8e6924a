"""Opening a store in PostgreSQL: its URL, its password, its schema and its format."""

import contextlib
import logging
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from loopl_actors import StoreError
from loopl_actors.models.local import process
from loopl_actors.protocol import queries
from loopl_actors.storage import locate, open_store, read_store
from loopl_actors.storage.postgres import format
from loopl_actors.storage.schema import FORMAT
from loopl_actors.testing import RecordingAgent, ScriptedModel
from tests.support.postgres import execute, free_port

PASSWORD = "TOP", "SECRET"


def shown(error):
    return "".join(traceback.format_exception(error)) + repr(error)


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://me:{}{}@{at}/db",
        "postgresql://me@{at}/db?password={}{}",
        "postgresql://me@{at}/db?sslpassword={}{}",
        *(f"postgresql://me:{{}}{sign}{{}}@{{at}}/db" for sign in "@/?#%& :\0\udcff"),
        "postgresql://me:{}%FF{}@{at}/db",
        "postgresql://me:1/{}{}@{at}/db",
        "postgresql://me:{}{}/db",
        "postgresql://me:{}{}@[::1/db",
        "postgresql://{at}?password={}@{}",
        "postgresql://{at}/db?password={}&{}",
        "postgresql://{at}/db&password={}{}",
        "postgresql://{at}/db password={}{}",
        "postgresql://me:{}{}@{at}/db?sslmode=perhaps",
        "postgresql:/me:{}{}@{at}/db",
        "postgresql+psycopg://me:{}{}@{at}/db",
        "jdbc:postgresql://{at}/db?password={}{}",
        '"postgresql://me:{}{}@{at}/db"',
        "me:{}{}@{at}/db",
        "host=127.0.0.1 password={}{}",
        "Host=127.0.0.1;Password={}{}",
    ],
    ids=ascii,
)
@pytest.mark.parametrize("kind", [str, Path])
def test_a_password_is_in_no_error_and_no_files_name(form, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PGHOSTADDR", "127.0.0.1")
    monkeypatch.setenv("PGPORT", str(port := free_port()))
    with pytest.raises(StoreError) as raised:
        open_store(kind(form.format(*PASSWORD, at=f"127.0.0.1:{port}")))
    assert not [part for part in PASSWORD if part in shown(raised.value)]
    assert not list(tmp_path.iterdir())


def test_a_url_is_read_as_people_save_it():
    for url in ("postgres://a:b@c:1/d", "\ufeff PostgreSQL://a:b%40@c:1/d?sslmode=require\r\n"):
        assert repr(locate(url)) == "postgresql://a@c:1/d"
    for name in ("user=7/a.db", "ana@example.com.db", "12:30.db", "postgresql/a.db"):
        assert locate(name) == Path(name).resolve()


def test_a_password_that_works_is_shown_nowhere(postgres_url, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    password, model = urlsplit(postgres_url).password, ScriptedModel(["Hello."])
    with RecordingAgent(tmp_path / "run.yaml", model, store=postgres_url) as agent:
        seen = [agent("Hi"), agent.status(), agent.supervisor, model.requests]
    monkeypatch.setenv("DATABASE_URL", postgres_url)
    monkeypatch.setenv("PGPASSWORD", password)
    seen += [caplog.text, (tmp_path / "run.yaml").read_text(), process._environment()]
    assert password not in repr(seen)
    with pytest.raises(StoreError, match="authentication failed") as raised:
        open_store(postgres_url.replace(password, f"{password}x"))
    assert password not in shown(raised.value)


@pytest.fixture
def next_format(monkeypatch):
    def release(script="CREATE TABLE copies AS SELECT id FROM conversations;"):
        monkeypatch.setattr(format, "FORMAT", FORMAT + 1)
        monkeypatch.setattr(format, "SCRIPTS", [*scripts, (FORMAT + 1, script)])

    scripts = format.SCRIPTS
    monkeypatch.setattr(format, "IN_USE_TIMEOUT_S", 0.5)
    return release


def stored_format(url):
    return execute(url, "SELECT number FROM loopl.store_format")


def test_those_who_start_together_create_and_migrate_once(postgres_url, next_format):
    for number in (FORMAT, FORMAT + 1):
        with ThreadPoolExecutor(4) as threads:
            for store in list(threads.map(open_store, [postgres_url] * 4)):
                store.close()
        assert stored_format(postgres_url) == [(number,)]
        next_format()


def test_a_migration_is_whole_and_waits_for_the_older_release(start, postgres_url, next_format):
    (old := start(store=postgres_url))("before")
    next_format()
    with pytest.raises(StoreError, match="stop all of them"):
        open_store(postgres_url)
    old("after")
    old.shutdown()
    next_format("DELETE FROM messages; DELETE FROM no_such_table;")
    with pytest.raises(StoreError, match="no_such_table"):
        open_store(postgres_url)
    assert stored_format(postgres_url) == [(FORMAT,)]
    next_format()
    open_store(postgres_url).close()
    assert len(read_store(postgres_url, queries.ReadHistory("default"))) == 4


def test_a_newer_format_is_refused_and_left_as_it_is(postgres_url):
    open_store(postgres_url).close()
    execute(postgres_url, "UPDATE loopl.store_format SET number = 99")
    for use in (open_store, lambda url: read_store(url, queries.Barrier())):
        with pytest.raises(StoreError, match=r"format 99.*upgrade"):
            use(postgres_url)
    assert stored_format(postgres_url) == [(99,)]


def test_other_programs_tables_are_left_alone(start, postgres_url):
    execute(postgres_url, "CREATE TABLE public.messages AS SELECT 1 AS own")
    with pytest.raises(StoreError, match="there is no store"):
        read_store(postgres_url, queries.FindConversations())
    execute(postgres_url, "CREATE SCHEMA loopl CREATE TABLE runs (own INT)")
    with pytest.raises(StoreError, match="not a loopl store"):
        open_store(postgres_url)
    execute(postgres_url, "DROP TABLE loopl.runs")
    assert start(store=postgres_url)("hello").text == "hello"
    assert execute(postgres_url, "SELECT * FROM public.messages") == [(1,)]


def test_a_user_needs_only_a_schema_of_their_own(start, postgres_url):
    password = urlsplit(postgres_url).password
    execute(postgres_url, f"CREATE USER plain PASSWORD '{password}'")
    url = postgres_url.replace("//loopl:", "//plain:")
    with pytest.raises(StoreError, match="make that user the schema's owner"):
        open_store(url)
    execute(postgres_url, "CREATE SCHEMA loopl AUTHORIZATION plain")
    assert start(store=url)("hello").text == "hello"


def test_a_pooler_that_shares_sessions_is_refused_before_anything_is_written(postgres_url):
    """Through such a pooler, all connections get one answer when they ask for their process."""
    execute(postgres_url, "CREATE FUNCTION public.pg_backend_pid() RETURNS int RETURN 1")
    with pytest.raises(StoreError, match="session mode"):
        open_store(f"{postgres_url}?options=-csearch_path%3Dpublic,pg_catalog")
    assert execute(postgres_url, "SELECT to_regnamespace('loopl')") == [(None,)]


def test_an_encoding_that_cannot_hold_all_text_is_refused(postgres_server):
    with pytest.raises(StoreError, match=r"LATIN1.*UTF8"):
        open_store(postgres_server.new_database("TEMPLATE template0 ENCODING 'LATIN1'"))


@pytest.mark.parametrize(("given", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_commits_are_durable_whatever_the_servers_default(postgres_url, given, used):
    url = f"{postgres_url}?options=-csynchronous_commit%3D{given}"
    with contextlib.closing(open_store(url)) as store, store.exclusive() as db:
        assert db.execute("SHOW synchronous_commit").fetchall() == [(used,)]


def test_no_query_finds_forgotten_text(start, postgres_url):
    agent = start(store=postgres_url)
    for _ in range(3):
        agent("SECRET")
    execute(postgres_url, "ANALYZE")
    agent.forget("default")
    tables = execute(postgres_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'loopl'")
    for table in ["pg_stats", *(f"loopl.{name}" for (name,) in tables)]:
        assert not execute(postgres_url, f"SELECT FROM {table} t WHERE t::text LIKE '%SECRET%'")


def test_the_planner_samples_no_letter(postgres_url):
    """Its statistics would stay for as long as the table is found empty."""
    open_store(postgres_url).close()
    sql = """INSERT INTO loopl.letters (recipient, sender, sender_session, bodies)
        SELECT 'a', 'b', 'c', ARRAY['SECRET'::bytea] FROM generate_series(1, 3)"""
    execute(postgres_url, f"{sql}; ANALYZE loopl.letters")
    sampled = "SELECT attname FROM pg_stats WHERE tablename = 'letters'"
    assert {name for (name,) in execute(postgres_url, sampled)} == {"recipient", "id", "sent"}
