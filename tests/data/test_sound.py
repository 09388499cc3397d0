import sys

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

from shohin.data.loading import Output
from shohin.data.sound import parse_features
from shohin.errors import InputError, UnsupportedError
from tests.data.support import loaded, loader, tone, whole

NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, 16000).astype(np.float32)


def feed(*sample, features=None, dtype="float32"):
    return loader(*sample, dtype=dtype, sound=features and parse_features(features)).feeds[0]


def by_definition(samples, mels=40):
    """tf.signal's stft, linear_to_mel_weight_matrix and mfccs_from_log_mel_spectrograms."""
    samples, n = samples / samples.max(), np.arange(480)
    frames = np.array([samples[start : start + 480] for start in range(0, 15521, 320)])
    waves = np.exp(-2j * np.pi * np.outer(n, np.arange(257)) / 512)
    spectrum = np.abs(frames * (0.5 - 0.5 * np.cos(2 * np.pi * n / 480)) @ waves)
    bins, low, high = (2595 * np.log10(1 + f / 700) for f in (np.linspace(0, 8000, 257), 20, 4000))
    edges = np.linspace(low, high, mels + 2)
    bank = [np.interp(bins, edges[m : m + 3], [0, 1, 0]) for m in range(mels)]
    logs = np.log(spectrum @ np.transpose(bank) + 1e-6)
    mirrored = np.fft.fft(np.hstack([logs, logs[:, ::-1]]))[:, :mels]
    return logs, (mirrored * np.exp(-0.5j * np.pi * np.arange(mels) / mels)).real / (
        2 * mels
    ) ** 0.5


def test_features_follow_their_definition_in_every_layout(tmp_path):
    soundfile.write(path := tmp_path / "noise.wav", NOISE, 16000, "FLOAT")
    logs, cepstra = by_definition(NOISE.astype(float))
    for sample, features, expected in [
        ((49, 10, 1), "mfcc", cepstra[:, :10, None]),
        ((1, 13, 49), "mfcc", cepstra[:, :13].T[None]),
        ((490,), "mfcc", cepstra[:, :10].ravel()),
        ((49, 1, 40), "log_mel", logs[:, None]),
        ((40, "time"), "log_mel", logs.T),
        ((49, 32), "log_mel", by_definition(NOISE.astype(float), 32)[0]),
        ((1, 16000), None, NOISE[None]),
    ]:
        assert_allclose(feed(*sample, features=features).convert(path), expected, atol=2e-4)
    assert_allclose(feed(49, 10, features="mfcc").convert(NOISE), cepstra[:, :10], atol=2e-4)
    assert_allclose(feed(16000, dtype="int16").convert(path), NOISE * 32768, atol=0.51)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.flac", 16000, "PCM_16", 1),
        ("a.WAV", 44100, "PCM_24", 2),
        ("a.wav", 8000, "PCM_U8", 1),
        ("a.wav", 48000, "FLOAT", 3),
    ],
)
def test_every_rate_and_depth_gives_the_same_samples(tmp_path, name, rate, subtype, channels):
    soundfile.write(tmp_path / name, np.tile(tone(440, 1, rate), (channels, 1)).T, rate, subtype)
    assert_allclose(feed(16000).convert(tmp_path / name), tone(440), atol=0.02)


def test_a_short_clip_is_padded_and_a_long_one_gives_its_loudest_part(tmp_path):
    word = tone(440, 0.5)
    soundfile.write(path := tmp_path / "a.wav", word, 16000, "FLOAT")
    assert_allclose(feed(16000).convert(path), np.pad(word, (0, 8000)), atol=1e-6)
    for before, after, start in ((40000, 30000, 4000), (0, 30000, 0), (40000, 0, 8000)):
        soundfile.write(path, long := np.pad(word, (before, after)), 16000, "FLOAT")
        for given in (path, long):
            energy = feed(16000, features="samples").convert(given) ** 2
            assert energy.sum() == pytest.approx((word**2).sum(), rel=1e-4)
            assert np.average(np.arange(16000), weights=energy) == pytest.approx(
                start + 4000, abs=400
            )


def test_class_folders_of_sound_take_the_longest_clips_length(tmp_path, caplog):
    for name, seconds in (("high", 0.25), ("low", 0.5), ("_background_noise_", 3)):
        (tmp_path / name).mkdir()
        soundfile.write(tmp_path / name / "1.flac", tone(300, seconds, 8000), 8000)
    source = loader("time")
    examples, names = loaded(source, tmp_path)
    assert (names, examples.shapes[0]) == (("high", "low"), (8000,))
    assert "left out" in caplog.text
    source.note_training(examples)
    recorded = parse_features(str(source.preparation.sound))
    assert_array_equal(
        loader("time", sound=recorded).feeds[0].convert(tmp_path / "high" / "1.flac"),
        whole(examples).inputs[0][0],
    )
    assert len(loaded(source, tmp_path / "low", loss=None)[0]) == 1


def test_a_recogniser_is_given_whole_clips(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(300, 2), 16000)
    (tmp_path / "a.txt").write_text("ah\n")
    source = loader(16000)
    with pytest.raises(InputError, match=r"a\.wav: the sound lasts 2 s, but the model takes 1 s"):
        source.examples(source.open(tmp_path, [Output("ctc")])[0], [Output("ctc")])


def test_a_guess_at_the_axis_of_time_is_said(caplog):
    assert feed(64, 32, features="log_mel:time=last").listener.features.mels == 64
    assert not caplog.text
    assert feed(64, 32, features="log_mel").listener.features.mels == 32
    assert "time=first or time=last" in caplog.text


@pytest.mark.parametrize(
    ("sample", "features", "contents", "message"),
    [
        ((49, 10, 1), None, None, "give the option `features`"),
        ((49, 10), "mfcc:seconds=2", None, "does not take 2 s"),
        ((49, 10), "mfcc:coefficients=13", None, "does not take 13 coefficients"),
        ((49, 10), "mfcc:hop=0.02", None, "in milliseconds"),
        ((49, 10), "mfcc:rate=8k", None, "rate is '8k'"),
        ((49, 10), "mfcc:high=9000", None, "at most rate/2"),
        ((49, 10), "mfcc:colour=1", None, "no setting 'colour'"),
        ((49, 10), "mel", None, "expected mfcc, log_mel or samples"),
        ((16000,), None, b"RIFF", "cannot read the sound .*damaged"),
        ((16000,), None, b"", "it is empty"),
    ],
)
def test_what_does_not_fit_is_explained(tmp_path, sample, features, contents, message):
    soundfile.write(path := tmp_path / "a.wav", NOISE, 16000)
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(InputError, match=message):
        feed(*sample, features=features).convert(path)


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(UnsupportedError, match=r"pip install 'shohin\[sound\]'"):
        feed(16000).convert(tmp_path / "a.wav")
