"""Reads the images of a request from the store on its way to the ModelActor."""

from msgspec.structs import replace

from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle.effects import CallModel, Prepare
from loopl_actors.protocol import vision
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.queries import ReadImages
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.job import Job, JobFailed


def send_with_images(children: ChildSupervisor, job: Job[CallModel | Prepare]) -> None:
    """Only the job has the bytes, so they leave memory when it ends."""
    effect = job.message

    def send(stored: tuple[Image, ...] | JobFailed) -> None:
        if isinstance(stored, JobFailed):
            job.finish(stored)
        elif not (job.over or children.closing):
            by_id = {image.id: image for image in stored}
            messages = vision.map_images(
                effect.request.messages,
                lambda image: image if image.data else by_id.get(image.id, vision.NOT_SHOWN),
            )
            job.message = replace(effect, request=replace(effect.request, messages=messages))
            # An idle actor still refers to its last job.
            job.when_over(lambda: setattr(job, "message", effect))
            children.send(ModelActor, job)

    if effect.images:
        children.query(StoreActor, ReadImages(effect.images), send)
    else:
        children.send(ModelActor, job)
