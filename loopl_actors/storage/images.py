"""The SQL for images. Each is stored once, for as long as some conversation uses it."""

from collections.abc import Iterable

from loopl_actors.protocol.image import Image
from loopl_actors.protocol.records import KeepImages
from loopl_actors.storage.interface import Connection


def keep(db: Connection, name: str, write: KeepImages) -> None:
    """An image that comes without its bytes is used only if the store has them already."""
    for image in write.images:
        if image.data is not None:
            # Unlike DO NOTHING, this locks the row, which another process may be about to delete.
            sql = """INSERT INTO images (id, media_type, width, height, data) VALUES (?, ?, ?, ?, ?)
                ON CONFLICT (id) DO UPDATE SET width = excluded.width WHERE FALSE"""
            db.execute(sql, (image.id, image.media_type, image.width, image.height, image.data))
        sql = """INSERT INTO image_uses (conversation, run_id, image) SELECT ?, ?, id FROM images
            WHERE id = ? /*postgres FOR KEY SHARE*/ ON CONFLICT DO NOTHING"""
        db.execute(sql, (name, write.run_id, image.id))
    if write.run_id:
        sql = "SELECT image FROM image_uses WHERE conversation = ? AND run_id = ?"
        used = {each for (each,) in db.execute(sql, (name, write.run_id))}
        for dropped in used - {image.id for image in write.images}:
            _release(db, name, write.run_id, dropped)


def read(db: Connection, ids: Iterable[str]) -> tuple[Image, ...]:
    sql = "SELECT data, media_type, id, width, height FROM images WHERE id = ?"
    return tuple(Image(*row) for each in ids for row in db.execute(sql, (each,)).fetchall())


def release_one(db: Connection, name: str) -> int | None:
    """End one of a conversation's uses, if it has any. Returns the bytes that this deleted."""
    sql = "SELECT run_id, image FROM image_uses WHERE conversation = ? LIMIT 1"
    use = db.execute(sql, (name,)).fetchone()
    return _release(db, name, *use) if use else None


def _release(db: Connection, name: str, run_id: str, image: str) -> int:
    db.execute("SELECT 1 FROM images WHERE id = ? /*postgres FOR UPDATE*/", (image,))
    sql = "DELETE FROM image_uses WHERE conversation = ? AND run_id = ? AND image = ?"
    db.execute(sql, (name, run_id, image))
    unused = "FROM images WHERE id = ? AND NOT EXISTS (SELECT 1 FROM image_uses WHERE image = id)"
    (size,) = db.execute(f"SELECT length(data) {unused}", (image,)).fetchone() or (0,)
    db.execute(f"DELETE {unused}", (image,))
    return int(size)
