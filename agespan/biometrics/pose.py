"""Estimate head pose from five landmarks."""

import math

import numpy as np
from insightface.utils.face_align import arcface_dst

from agespan.biometrics.align import Points

LANDMARK_TEMPLATE_3D = np.column_stack([arcface_dst, [0, 0, 20, 4, 4]])
"""ArcFace's frontal template, with the approximate distance of each landmark in front of the eyes, in pixels."""


def estimate_pose_angle(landmarks: Points) -> float:
    """Return the angle between the face's direction and the camera axis, in degrees. It combines yaw and pitch."""
    centred_template = LANDMARK_TEMPLATE_3D - LANDMARK_TEMPLATE_3D.mean(0)
    centred_landmarks = landmarks - landmarks.mean(0)
    projection = np.linalg.lstsq(centred_template, centred_landmarks)[0]
    image_x_axis, image_y_axis = projection.T
    x, y, z = np.cross(image_x_axis, image_y_axis)
    return math.degrees(math.atan2(math.hypot(x, y), z))
