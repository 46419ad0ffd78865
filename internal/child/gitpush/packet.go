package gitpush

import (
	"fmt"
	"io"
	"strconv"
)

const (
	lengthDigits = 4
	// The bands of a multiplexed answer.
	bandData, bandError = 1, 3
)

// readPacket reads one of git's pkt-lines. It returns nil for a flush.
func readPacket(in io.Reader) ([]byte, error) {
	var digits [lengthDigits]byte
	if _, err := io.ReadFull(in, digits[:]); err != nil {
		return nil, err
	}
	length, err := strconv.ParseUint(string(digits[:]), 16, 16)
	switch {
	case err == nil && length == 0:
		return nil, nil
	case err != nil || length <= lengthDigits:
		return nil, errMalformed
	}
	packet := make([]byte, length-lengthDigits)
	_, err = io.ReadFull(in, packet)
	return packet, err
}

// appendPacket appends a pkt-line, or a flush for nil.
func appendPacket(to, packet []byte) []byte {
	if packet == nil {
		return append(to, "0000"...)
	}
	return fmt.Appendf(to, "%04x%s", len(packet)+lengthDigits, packet)
}

// SkipAdvertisement reads the list of refs with which a server begins, over ssh.
func SkipAdvertisement(in io.Reader) error {
	for {
		if packet, err := readPacket(in); packet == nil || err != nil {
			return err
		}
	}
}
