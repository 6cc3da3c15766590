"""An uncompressed DICOM slide, written with pydicom alone."""

import numpy as np
import pydicom
from PIL import Image, ImageCms
from pydicom.uid import ExplicitVRLittleEndian, VLWholeSlideMicroscopyImageStorage, generate_uid

ORIGIN_MM = (20.0, 40.0)
FRAME = 256


def item(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset


def code(value, scheme, meaning):
    return [item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def write_dicom_slide(folder, pixels, mpp, shrinks=(1, 4)):
    """Rows run along the slide's -X and columns along -Y, as on most scanners. The smallest level sorts first."""
    folder.mkdir(parents=True)
    shared = {f"{name}UID": generate_uid() for name in ("StudyInstance", "SeriesInstance", "FrameOfReference")}
    shared["SpecimenDescriptionSequence"] = [
        item(
            SpecimenIdentifier="S1",
            SpecimenUID=generate_uid(),
            IssuerOfTheSpecimenIdentifierSequence=[],
            SpecimenPreparationSequence=[],
        )
    ]
    for number, shrink in enumerate(shrinks):
        level = np.asarray(Image.fromarray(pixels).reduce(shrink))
        height, width = level.shape[:2]
        padded = np.pad(level, ((0, -height % FRAME), (0, -width % FRAME), (0, 0)), constant_values=255)
        frames = padded.reshape(-1, FRAME, padded.shape[1] // FRAME, FRAME, 3).swapaxes(1, 2)
        image_type = (
            ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"] if shrink == 1 else ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"]
        )
        measures = item(PixelSpacing=[f"{mpp * shrink / 1000:.8f}"] * 2, SliceThickness=0.004)
        optical_path = item(
            OpticalPathIdentifier="1",
            ICCProfile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
            IlluminationTypeCodeSequence=code("111744", "DCM", "Brightfield illumination"),
            IlluminationColorCodeSequence=code("414298005", "SCT", "Full Spectrum"),
        )
        dataset = item(
            **shared,
            SpecificCharacterSet="ISO_IR 100",
            SOPClassUID=VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=generate_uid(),
            Modality="SM",
            PatientID="TEST-1",
            PatientName="Tëst^Slide",
            StudyID="1",
            StudyDate="20200101",
            StudyTime="120000",
            InstanceNumber=number + 1,
            ImageType=image_type,
            ContainerIdentifier="C1",
            IssuerOfTheContainerIdentifierSequence=[],
            ContainerTypeCodeSequence=code("433466003", "SCT", "Microscope slide"),
            PositionReferenceIndicator="SLIDE_CORNER",
            DimensionOrganizationType="TILED_FULL",
            ImageOrientationSlide=[0, -1, 0, -1, 0, 0],
            TotalPixelMatrixOriginSequence=[
                item(XOffsetInSlideCoordinateSystem=ORIGIN_MM[0], YOffsetInSlideCoordinateSystem=ORIGIN_MM[1])
            ],
            TotalPixelMatrixColumns=width,
            TotalPixelMatrixRows=height,
            TotalPixelMatrixFocalPlanes=1,
            NumberOfOpticalPaths=1,
            OpticalPathSequence=[optical_path],
            SharedFunctionalGroupsSequence=[item(PixelMeasuresSequence=[measures])],
            LossyImageCompression="00",
        )
        dataset.file_meta = pydicom.dataset.FileMetaDataset(item(TransferSyntaxUID=ExplicitVRLittleEndian))
        dataset.set_pixel_data(frames.reshape(-1, FRAME, FRAME, 3), "RGB", 8, generate_instance_uid=False)
        dataset.NumberOfFrames = frames.shape[0] * frames.shape[1]
        dataset.save_as(folder / f"level-{9 - number}.dcm", enforce_file_format=True)
    return folder
