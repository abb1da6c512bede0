// The default ids hash absolute paths, so the bundle would depend on where it was built.
module.exports = { optimization: { moduleIds: 'natural', chunkIds: 'natural' } };
